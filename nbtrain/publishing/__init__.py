"""Publish a run: its model card, its gallery and the push to the Hub."""
