"""bench-serve: a load generator for any OpenAI server."""
