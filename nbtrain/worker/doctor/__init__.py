"""The worker's part of `nbtrain doctor`."""
