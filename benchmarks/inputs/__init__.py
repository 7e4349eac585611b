"""The texts that the bench scripts read or make."""
