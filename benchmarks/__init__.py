"""What the bench scripts share. It is not installed with the engine."""
