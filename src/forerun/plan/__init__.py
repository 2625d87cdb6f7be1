"""What a run will take: memory, time, failures, energy and cost; the search for a layout; calibration."""
