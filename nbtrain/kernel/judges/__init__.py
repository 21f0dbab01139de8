"""Score and compare what runs have learned. Each objective has its own `Judge`."""
