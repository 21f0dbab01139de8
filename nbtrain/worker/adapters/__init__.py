"""LoRA and DoRA: the layer, and its weights' names and files."""
