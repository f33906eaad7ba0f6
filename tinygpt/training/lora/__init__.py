"""LoRA: planning it, its layers, and merging its result."""
