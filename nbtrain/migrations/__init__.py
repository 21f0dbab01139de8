"""Turns what earlier releases stored into today's formats, when it is opened."""
