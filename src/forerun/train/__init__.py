"""The training loop and what it is handed: batches, an objective, an updater, meters and checkpoints."""
