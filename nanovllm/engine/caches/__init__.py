"""What the scheduler knows of each kind of cache. Blocks and states are only numbers here."""
