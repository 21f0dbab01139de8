"""The worker process, and the supervisor that watches it from the cell."""
