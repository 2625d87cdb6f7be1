"""Sweeps and loss forecasts: many runs of one job, on one prepared dataset and the local devices."""
