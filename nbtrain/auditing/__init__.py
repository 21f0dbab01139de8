"""Audit the photos as an experienced trainer would: each by itself, and the set as a whole."""
