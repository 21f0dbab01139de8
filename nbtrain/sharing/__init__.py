"""Notebooks that are ready to hand to others. Imports no torch."""
