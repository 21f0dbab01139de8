"""Where a base model comes from, and what it is. Imports no torch."""
