"""Convert what earlier releases stored into the current formats, in memory, when it is opened."""
