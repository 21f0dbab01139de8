"""Read, match to a model, change and write LoRA files of any layout. This package imports no torch."""
