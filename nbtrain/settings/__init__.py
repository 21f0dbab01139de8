"""`Job`, with its defaults, its checks and its file format."""
