"""The parts of reinforcement learning. `train/objectives/rl.py` puts them together."""
