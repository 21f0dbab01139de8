"""LoRA files of any layout: read, fitted to a model, changed and written, without torch."""
