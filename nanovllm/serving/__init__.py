"""The OpenAI protocol, and what speaks it: the server, batch files, the terminal chat and the load client."""
