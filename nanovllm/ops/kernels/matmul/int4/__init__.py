"""Matmuls with 4-bit weights."""
