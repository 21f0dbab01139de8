"""The code that builds and pretrains the practice model."""
