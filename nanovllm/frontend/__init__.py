"""Between callers and the engine: prompts go in, and text comes out."""
