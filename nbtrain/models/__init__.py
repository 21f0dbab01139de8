"""Find, describe and download base models. This package imports no torch."""
