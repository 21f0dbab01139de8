"""A project's folder: its settings, photos and attempts. It is the one truth, and widgets only show it."""
