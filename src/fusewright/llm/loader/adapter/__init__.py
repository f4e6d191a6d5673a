"""PEFT LoRA adapters, saved or in memory, which are merged into the weights while those load."""
