"""Cheaper ways to run layers of diffusers and torch, each of which is compared with stock before it is used."""
