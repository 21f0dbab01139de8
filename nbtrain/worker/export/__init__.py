"""Turn checkpoints into the files that users take away."""
