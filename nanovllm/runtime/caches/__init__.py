"""The caches on the device: their memory, and how a step's work on them is cut up for the kernels."""
