"""Runs step plans on a device: its state, its memory, its CUDA graphs, and the other ranks."""
