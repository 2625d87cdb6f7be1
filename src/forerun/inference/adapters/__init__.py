"""One adapter for each inference engine: how to start it, and what the gateway must do for it."""
