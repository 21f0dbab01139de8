"""A job's stages, and the loop."""
