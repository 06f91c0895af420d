import pytest
import torch

from narrowgauge.gemm import dispatch as linear
from narrowgauge.gemm.fp8 import dispatch as fp8
from narrowgauge.moe import api as moe
from narrowgauge.runtime import card


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def as_ampere(monkeypatch):
    """The code of an sm_80, on whichever card this is."""
    real = card.card(0)
    monkeypatch.setattr(card.Card, "hopper", False)
    monkeypatch.setattr(card.Card, "overlaps_launches", False)
    monkeypatch.setattr(card.Card, "converts_fp8", False)
    monkeypatch.setattr(card, "card", lambda index: real._replace(shared_bytes=102400))
    for made in (fp8._matmul_plans, fp8._grouped_plans, linear._plans, moe._plans):
        monkeypatch.setattr(made, "_made", {})


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
