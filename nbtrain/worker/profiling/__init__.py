"""Trace the real training step on fake tensors, and derive the planner's memory profiles from the traces."""
