"""Panels for a trained run. Each is a thin layer over `Run`, and does nothing until it is clicked."""
