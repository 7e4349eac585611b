"""Linear layers and experts."""
