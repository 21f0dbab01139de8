"""Photos and captions: finding, decoding and checking them. Imports no torch."""
