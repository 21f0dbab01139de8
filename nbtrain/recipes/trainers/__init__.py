"""One module for each trainer whose recipes are read, with the table of its names."""
