import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    """The kernels' inputs are random, and a rare draw could lie beyond a tolerance."""
    torch.manual_seed(0)
