"""Orders retrieved documents so that prompts share prefixes."""
