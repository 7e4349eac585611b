"""Speculative decoding. docs/speculation.md explains it; then read verification.py and speculation.py."""
