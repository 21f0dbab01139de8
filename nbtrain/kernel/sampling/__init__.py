"""Generate pictures in the warm worker, for samples, scores and comparisons."""
