"""Tool calls: how each model family writes them, how they are read, and grammars that enforce them."""
