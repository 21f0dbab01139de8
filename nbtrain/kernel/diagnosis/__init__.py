"""The checks behind `nbtrain doctor`."""
