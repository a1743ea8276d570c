"""A capture, and the graphs made of it, on one rank in this process."""

import copy
import subprocess
import sys
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional as F
from torch_models import MEGATRON, Decoder, Function, batch
from torch_ranks import assert_close, assert_steps_alike, calls

import distir
from distir.errors import CompileError

pytestmark = pytest.mark.filterwarnings("ignore::distir.torch.FallbackWarning")


@pytest.fixture(scope="module")
def parallel():
    """`parallelize` on the fake process group, with one rank."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1, 1))
    yield lambda model, *args, **options: distir.torch.parallelize(model, mesh, args, **options)
    dist.destroy_process_group()


def checked(parallel, function, shape, *shapes):
    """A function of an input and some weights, once its loss and gradients have been compared."""
    torch.manual_seed(0)
    one, x = Function(function, *shapes), torch.randn(shape)
    assert_steps_alike(many := parallel(one, x), one, x, loss=lambda out: out.sin().sum())
    return many


def nodes(model, name):
    return [node for node in model.plan.source.nodes if node.name == f"aten.{name}"]


def attend(x, w, mask, repeats=1):
    q, k = x * w, x[:, ::repeats] + w
    k = k.unsqueeze(2).expand(-1, -1, repeats, -1, -1).reshape(q.shape)
    return F.scaled_dot_product_attention(q, k, k if repeats == 1 else repeated(x[:, 1::2] * w), mask(x))


def repeated(x):
    return x.unsqueeze(2).expand(-1, -1, 2, -1, -1).flatten(1, 2)


def lower(diagonal=0):
    return torch.ones(5, 5).tril(diagonal).bool()


@pytest.mark.parametrize(
    ("mask", "is_causal"),
    [
        (lambda x: lower().expand(2, 1, 5, 5), True),
        (lambda x: torch.zeros(5, 5).masked_fill(~lower(), torch.finfo(x.dtype).min), True),
        (lambda x: torch.ones(1, 5, dtype=torch.bool), False),
        (lambda x: lower(1), None),
        (lambda x: torch.zeros(5, 5).masked_fill(~lower(), -2.0), None),
        (lambda x: lower() & (x[:, :1, :1, :1] < 9), None),
        (lambda x: lower() & (torch.arange(2) == 0).reshape(2, 1, 1, 1) | torch.eye(5).bool(), None),
    ],
)
def test_a_constant_causal_mask_becomes_the_flag(parallel, mask, is_causal):
    many = checked(parallel, partial(attend, mask=mask), (2, 4, 5, 3), (3,))
    for node in nodes(many, "scaled_dot_product_attention") + nodes(
        many, "scaled_dot_product_attention_backward"
    ):
        assert (node.operands[-1] is None, node.attrs["is_causal"]) == (
            is_causal is not None,
            bool(is_causal),
        )
    assert calls(many.graphs.forward, "flash") == calls(many.graphs.backward, "flash") == 1


def test_repeated_keys_become_groups(parallel):
    many = checked(parallel, partial(attend, mask=lambda x: None, repeats=2), (2, 4, 5, 3), (3,))
    (node,) = nodes(many, "scaled_dot_product_attention_backward")
    assert node.attrs["enable_gqa"] and node.operands[2].shape == node.results[1].shape == (2, 2, 5, 3)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 4), (3, 4), (3,)],
        [(2, 3, 2, 5, 4), (3, 1, 6, 4), (2, 1, 1, 5, 6)],
        [(2, 5, 4), (2, 5, 4), (5, 5)],
    ],
)
def test_attention_of_any_rank_with_a_learned_mask(parallel, shapes):
    checked(
        parallel,
        lambda q, k, mask: F.scaled_dot_product_attention(
            q, k, k.cos(), mask.expand(*mask.shape[:-2], q.shape[-2], -1)
        ),
        *shapes,
    )


def test_the_rms_norm_stays_fused(parallel):
    many = checked(
        parallel, lambda x, a, b: F.rms_norm(F.rms_norm(x * a, (3,)), (4, 3), b, 0.1), (2, 4, 3), (3,), (4, 3)
    )
    assert len(nodes(many, "_fused_rms_norm_backward")) == 2


@pytest.mark.parametrize(
    "make", [partial(nn.LSTM, 4, 3), partial(nn.TransformerEncoderLayer, 4, 2, 5, 0.0, batch_first=True)]
)
def test_torchs_own_layers_take_no_fast_path(parallel, make):
    one, x = make(), torch.randn(3, 2, 4)
    assert_steps_alike(many := parallel(one, x), one, x, loss=lambda out: out[0].sin().sum())
    with torch.no_grad():
        assert_close(many.eval()(x)[0], one.eval()(x)[0])
    assert not many.plan.fallbacks


_VIEWS = [
    lambda y: y[1:],
    lambda y: y[..., ::2],
    lambda y: y.transpose(0, -1),
    lambda y: y.unsqueeze(1),
    lambda y: y[0] if y.ndim > 1 and len(y) else y,
    lambda y: y.diagonal() if y.ndim > 1 else y,
    lambda y: y.view(-1) if y.is_contiguous() else y,
]
_WRITES = [
    torch.relu_,
    torch.Tensor.zero_,
    lambda y: y.mul_(1),
    lambda y: y.copy_(y.exp()),
    lambda y: y.add_(y.sum()),
]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.booleans(), st.lists(st.sampled_from(_VIEWS), max_size=3), st.sampled_from(_WRITES))
def test_a_write_to_a_view(parallel, is_permuted, views, write):
    def function(x, w):
        view = y = (x + w).transpose(1, 2) * 2 if is_permuted else x + w
        for each in views:
            view = each(view)
        write(view)
        return y

    checked(parallel, function, (4, 3, 5), (4, 3, 5))


_OPS = [
    lambda a, b: a + b,
    lambda a, b: a * b + a,
    lambda a, b: (a * 1) * b.sum(0).expand(4, 4),
    lambda a, b: torch.cat([-a[:, 1:], b[:, :1]], 1),
    lambda a, b: torch.cat([a[2:], a[:2]]) - b,
    lambda a, b: a.t() @ b / 3,
    lambda a, b: a * (b.pow(2).mean(1, keepdim=True) + 1).rsqrt(),
    lambda a, b: a.tanh().reshape(2, 8).reshape(4, 4).t(),
]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.lists(st.tuples(st.sampled_from(_OPS), st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=6)
)
def test_no_rewrite_changes_what_is_still_read(parallel, steps):
    def function(x, *weights):
        values = [x, *weights]
        for op, first, second in steps:
            values.append(op(values[-first], values[-second]))
        return values[-1] + weights[0]

    torch.manual_seed(0)
    one, x = Function(function, (4, 4), (4, 4)), torch.randn(4, 4)
    many = parallel(one, x)
    for model in many, one:
        out = model(x)
        out.backward(x, retain_graph=True)
        out.backward(x)
    assert_steps_alike(many, one, x, loss=torch.sum, tolerance=1e-3)


def test_python_may_read_what_depends_on_no_input(parallel):
    checked(parallel, lambda x, w: x * w * (2 if torch.arange(len(x)).max() > 1 else 3), (4,), (4,))


def test_a_whole_float_still_promotes(parallel):
    many = parallel(Function(lambda x: (x * 2.0, x + 1, 2.0**x, x.clamp(max=1.0))), x := torch.arange(3))
    for got, wanted in zip(many(x), many.function(x), strict=True):
        assert_close(got, wanted)


def test_an_argument_that_is_overwritten(parallel):
    many = parallel(Function(lambda x, w: x.mul_(2) * w, (3,)), x := torch.ones(3))
    many(x).sum().backward()
    assert x.tolist() == many.w[0].grad.full_tensor().tolist() == [2, 2, 2]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(3)

    def forward(self, x):
        self.cache = x + 1
        self.total += x
        return x


OUTSIDE = torch.ones(3, requires_grad=True)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Function(lambda x: x[x > 0]), "makes a shape of them"),
        (Function(lambda x: x * x.sum().item()), "reads a tensor's values"),
        (Function(lambda x: x * OUTSIDE), "no parameter of the model"),
        (Function(lambda x: x * torch.rand(3, generator=torch.Generator())), "given a generator"),
        (Function(lambda x: x @ torch.ones(4)), "RuntimeError: "),
        (Counting(), "register that as a buffer"),
    ],
)
def test_what_cannot_be_captured_leaves_the_model_as_it_was(parallel, model, cause):
    before = copy.copy(vars(model))
    with pytest.raises(CompileError, match=f"cannot capture {type(model).__name__}: .*{cause}"):
        parallel(model, torch.ones(3))
    assert vars(model).keys() == before.keys() and all(vars(model)[key] is before[key] for key in before)
    assert type(torch.ones(1) + 1) is torch.Tensor and not torch.compiler.is_compiling()


def test_a_capture_and_torchs_own_compiler_leave_each_other_alone(parallel):
    def function(x, w):
        return F.scaled_dot_product_attention(F.rms_norm(x, (4,), w), x, x)

    one, x = Function(function, (4,)), torch.randn(1, 2, 3, 4)
    (wanted,) = torch.autograd.grad(one(x).sum(), one.w[0])
    for _ in range(2):
        torch.compiler.reset()
        assert nodes(parallel(one, x), "scaled_dot_product_attention")
        compiled = torch.compile(one, backend="aot_eager", fullgraph=True)
        assert_close(torch.autograd.grad(compiled(x).sum(), one.w[0])[0], wanted)


def test_the_module_is_text_that_the_tools_take(parallel, tmp_path):
    many = parallel(Decoder(), kwargs=batch(), shard=MEGATRON)
    assert all(node.location.file.endswith("torch_models.py") for node in nodes(many, "mm"))
    (tmp_path / "model.mlir").write_text(distir.to_mlir(many.to_module()))
    checks = """
    CHECK: "aten.embedding"
    CHECK: "aten.scaled_dot_product_attention"{{.*}}is_causal:true
    CHECK: aten.nll_loss_forward"
    CHECK: aten.native_layer_norm_backward"
    """
    (tmp_path / "checks").write_text(checks)
    opt = [sys.executable, "-c", "from distir.tools.opt import main; main()", "-p", "dist-propagate"]
    text = subprocess.run([*opt, tmp_path / "model.mlir"], capture_output=True, check=True).stdout
    subprocess.run([sys.executable, "-m", "filecheck", tmp_path / "checks"], input=text, check=True)
