"""Each API's request bodies and replies, without any transport."""
