"""What a model is: its spec, its weights, the forward pass, and one file per family."""
