"""What changes an engine between two steps: updates of its weights, and sleep."""
