"""How a model is laid out for training, applied to the plain model from outside."""
