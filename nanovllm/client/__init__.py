"""How callers reach the engine: requests go in, and updates and outputs come out."""
