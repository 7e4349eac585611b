"""OpenAI's and Anthropic's APIs, over HTTP and in batch files."""
