"""The processes of tensor parallelism."""
