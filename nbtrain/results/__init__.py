"""A run's folder, and what is made from it: files, pictures and Hub repos."""
