"""Speculative decoding on the device: accepting a draft, and making the next. See docs/speculation.md."""
