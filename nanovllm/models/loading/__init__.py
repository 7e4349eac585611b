"""Finds a checkpoint, and builds a Decoder from its tensors."""
