"""Traces of the real step, and the planner's profiles that come from them."""
