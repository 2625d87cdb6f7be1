"""Use a trained model: evaluate it, generate with it, export it."""
