"""Loss forecasts: scaling laws, the trials that a budget buys, and what follows from them."""
