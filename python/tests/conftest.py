import sys

import pytest
import torch

# transformers would run these in unpatched models, which are our references. They round to TF32, or need a GPU.
for package in ("fla", "causal_conv1d"):
    sys.modules[package] = None

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    """Runs the test with each default device, and seeded."""
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def every_prefill_gains(monkeypatch):
    """Has a patched MLA layer run our projection on any GPU, so that its tests hold there too."""
    monkeypatch.setattr("ferrokern._native.is_hopper", lambda gpu: True)


@pytest.fixture
def no_grad():
    """For models that must run our ops, which they leave out when gradients are needed."""
    with torch.no_grad():
        yield
