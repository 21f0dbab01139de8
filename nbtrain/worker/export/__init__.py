"""Checkpoints turned into the files that users take away."""
