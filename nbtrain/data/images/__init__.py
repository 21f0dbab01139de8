"""Work on one picture's pixels: decoding, colour, crops and duplicates."""
