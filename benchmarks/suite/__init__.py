"""`bench.py --suite`: the whole speed table."""
