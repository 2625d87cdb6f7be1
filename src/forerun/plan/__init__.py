"""Predict a run: memory, time, failures, energy and cost; search for a layout; calibrate."""
