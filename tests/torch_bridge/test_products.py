"""Large products on a CPU give torch's own results, whichever library makes them."""

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torch_ranks import assert_steps_alike, calls, on_ranks, parallel, whole

from distir.torch.products import product, suits_onednn

SIDE = 192
VIEWS = {
    "dense": lambda x: x[:SIDE, :SIDE].contiguous(),
    "transposed": lambda x: x[:SIDE, :SIDE].contiguous().t(),
    "sliced": lambda x: x[1 : SIDE + 1, 3 : SIDE + 3],
    "strided": lambda x: x[::2, ::2],
    "repeated rows": lambda x: x[0, :SIDE].expand(SIDE, SIDE),
    "one element": lambda x: x[0, 0].expand(SIDE, SIDE),
}


@pytest.mark.parametrize("left", VIEWS)
@pytest.mark.parametrize("right", VIEWS)
def test_operands_may_be_any_view(left, right):
    first, second = torch.randn(2, 2 * SIDE, 2 * SIDE, generator=torch.Generator().manual_seed(0))
    x, y = VIEWS[left](first), VIEWS[right](second)
    torch.testing.assert_close(product(x, y), (x.double() @ y.double()).float(), rtol=1e-4, atol=1e-3)


def test_a_flop_counter_sees_the_product():
    with FlopCounterMode(display=False) as counter:
        product(torch.ones(SIDE, 256), torch.ones(256, 128))
    assert counter.get_total_flops() == 2 * SIDE * 256 * 128


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@on_ranks
def test_a_step_with_large_products(backend):
    torch.manual_seed(0)
    one, x = (
        nn.Sequential(nn.Linear(256, 1024), nn.Tanh(), nn.Linear(1024, 256, bias=False)),
        torch.randn(256, 256),
    )
    many = parallel(one, x, shard={"0.weight": "R, S[0]"})
    if backend:
        many.compile(backend=backend, fullgraph=True)
    assert_steps_alike(many, one, x, loss=lambda out: whole(out).square().mean())
    assert calls(many.graphs.forward, "distir.product") == 2 * suits_onednn(x, x, x.device)
