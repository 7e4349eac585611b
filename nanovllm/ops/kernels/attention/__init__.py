"""Paged attention, and the kernel that fills its cache."""
