"""What a caller can set: the engine's options and a request's, their checks, and their flags."""
