"""Hardware, estimates, and the search for a setup that fits."""
