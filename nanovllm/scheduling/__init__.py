"""Who runs in the next step, and in which blocks. There are no tensors here."""
