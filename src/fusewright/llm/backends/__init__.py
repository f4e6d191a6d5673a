"""One `Backend` and one `ModelRunner` for each way of running a model."""
