"""A run's folder: its record, checkpoints, mirror and scores, and its way to the Hub."""
