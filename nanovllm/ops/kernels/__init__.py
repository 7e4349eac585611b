"""The ops in Triton. All tensors must be contiguous, unless an op says otherwise.

Tile sizes are fixed, and no kernel is specialized on a size that changes from step to step. So start-up
can compile every kernel that generation needs.
"""
