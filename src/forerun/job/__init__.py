"""The job file: its schema and overrides, model shapes and presets, and the hardware catalogue."""
