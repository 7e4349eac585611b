"""The loop and its scheduler. Nothing here imports torch."""
