"""What a step returns for a position: a sample, or log-probabilities."""
