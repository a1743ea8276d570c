"""Uses of torch, each with the ops that it shows. Sizes of 2, 3 and 5 give uneven and empty shards."""

import numpy as np
import torch
import torch.nn.functional as F
from ops.harness import bools, floats, integers

aten = torch.ops.aten
USES = []


def use(names, function, *operands):
    """`names` are the ops to check, among those that the function and its backward pass call."""
    USES.append(([f"aten.{name}" for name in names.split()], function, operands))


def both(name, function, *operands):
    use(f"{name} {name}_backward", function, *operands)


def positive(*shape):
    return floats(*shape, low=0.1, high=0.9)


def ids(count, *shape):
    return integers(*shape, low=0, high=count)


x, y, row, cube = floats(5, 2), floats(5, 2), floats(5), floats(2, 5, 3)

# Arithmetic. Overloads that are not listed here get an example from their schema.
use("add.Tensor", lambda a, b: torch.add(a, b, alpha=2), cube, floats(5, 1))
use("add.Tensor", lambda a: (a + 1.5, a + 0), row)
use("add.Tensor", lambda a, b: a + b, integers(5, dtype="int32"), floats())
use("sub.Tensor rsub.Scalar", lambda a: (a - 2, 1 - a), integers(5))
use("mul.Tensor", lambda a: (a * 0.5, a * torch.inf), row)
use("mul.Tensor", lambda a, b: a * b, x, bools(2))
use("div.Tensor", lambda a: (a / 4, a / 0), row)
use(
    "div.Tensor_mode",
    lambda a: [torch.div(a, 4, rounding_mode=m) for m in ("floor", "trunc", None)],
    integers(5),
)
use("floor_divide pow.Tensor_Scalar sqrt", lambda a: (a // 2, a**2, a**0.5, a.sqrt()), ids(9, 5))
use("round.decimals", lambda a: a.round(decimals=1), row)
use("clamp", lambda a: (a.clamp(min=0), a.clamp(-1, 0.5)), integers(5))
use("where.self", torch.where, bools(5, 1), x, floats())
use("masked_fill.Scalar", lambda a, m: [a.masked_fill(m, v) for v in (0, 2, -torch.inf)], x, bools(2))
use("masked_fill.Tensor", torch.masked_fill, x, bools(2), floats())
use("fill.Tensor", aten.fill.Tensor, x, floats())
use("copy", lambda a, b: aten.copy(a.detach(), b), x, integers(2))
use("_to_copy", lambda a: (a.double(), a.long(), a.bool()), row)

for name, function in {
    "gelu": lambda a: (F.gelu(a), F.gelu(a, approximate="tanh")),
    "silu": F.silu,
    "mish": F.mish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "hardtanh": F.hardtanh,
    "leaky_relu": F.leaky_relu,
    "elu": lambda a: (F.selu(a), F.celu(a, 2.0), F.elu_(a.clone())),
    "softplus": lambda a: F.softplus(a, 2, 3),
    "hardshrink": F.hardshrink,
    "softshrink": F.softshrink,
    "threshold": lambda a: F.threshold(a, 0.5, -3),
}.items():
    both(name, function, floats(5, low=-4, high=4))
both("logit", lambda a: a.logit(0.2), positive(5))
both("_prelu_kernel", F.prelu, x, floats(2))
both("glu", F.glu, floats(5, 4))
use("log_sigmoid_forward log_sigmoid_backward", F.logsigmoid, row)
use("native_dropout_backward", lambda g, m: aten.native_dropout_backward(g, m, 1.25), row, bools(5))

# Views
use("view", lambda a: (a.view(-1, 3), a.view(2, 15)), cube)
use("view _unsafe_view", lambda a: (a.view(4, 3, 2), aten._unsafe_view(a, [24])), floats(4, 6))
use(
    "t permute transpose.int",
    lambda a: (a[0].t(), a[0, 0].t(), a.permute(2, 0, -2), a.transpose(-1, 0)),
    cube,
)
use("unsqueeze expand", lambda a: a.unsqueeze(-2).expand(2, -1, 3, 2), x)
use(
    "squeeze squeeze.dim squeeze.dims",
    lambda a: (a.squeeze(), a.squeeze(0), a.squeeze((0, 1))),
    floats(3, 1, 2),
)
use("repeat", lambda a: a.repeat(2, 3, 1), x)
use("flip roll", lambda a: (a.flip(0), a.roll((2, -1), (0, 1)), a.roll(3)), x)
use("tril triu", lambda a: (a.tril(), a.triu(1)), floats(5, 3))
both("diagonal", lambda a: a.diagonal(1), floats(3, 5))
use("slice.Tensor slice_backward", lambda a: (a[1:], a[-4:-1], a[::2]), floats(6, 2))
use("select.int select_backward", lambda a: (a[1], a[:, -1]), x)
use("slice_scatter", lambda a, b: a.slice_scatter(b, 1, 1, None, 2), cube, floats(2, 2, 3))
use("slice_scatter", torch.slice_scatter, x, y)
use("select_scatter", lambda a, b: a.select_scatter(b, -2, 3), cube, floats(2, 3))
use("split.Tensor unsafe_split.Tensor cat", lambda a: (*a.split(2), *a.unsafe_split(3)), x)
use(
    "split_with_sizes unsafe_split_with_sizes",
    lambda a: (*a.split([1, 4]), *a.unsafe_split_with_sizes([3, 2])),
    x,
)
use("unbind.int stack", lambda a: a.unbind(-1), x)
use("cat", lambda *parts: torch.cat(parts, -2), floats(0), x, integers(3, 2))
use("constant_pad_nd", lambda a: F.pad(a, (1, 0, 2, -1)), x)
use("constant_pad_nd", lambda a: F.pad(a, (0, 1), value=-100), integers(2, 5))

both("unfold", lambda a: a.unfold(1, 3, 2), cube)
use("view_as_complex view_as_real", lambda a: torch.view_as_real(torch.view_as_complex(a)), x)
use("_conj", lambda a: torch.view_as_complex(a).detach().conj(), x)
use("as_strided", lambda a: a.detach().as_strided((3, 2), (1, 4), 1), x)
use("as_strided_scatter", lambda a, b: a.as_strided_scatter(b, (3, 2), (1, 4), 1).detach(), x, floats(3, 2))

# Factories
use(
    "zeros ones full empty.memory_format",
    lambda: (torch.zeros(5, 2), torch.ones(3), torch.full((5,), 2), torch.empty(3)),
)
use(
    "new_zeros new_ones new_empty",
    lambda a: (a.new_zeros(3, 2), a.new_ones((), dtype=torch.bool), a.new_empty(3)),
    row,
)
use("new_full full_like", lambda a: (a.new_full((3,), 2.5), torch.full_like(a, 3, dtype=torch.int32)), row)
use("scalar_tensor linspace", lambda: (torch.scalar_tensor(2), torch.linspace(0, 1, 5)))
use(
    "arange arange.start arange.start_step",
    lambda: (torch.arange(5), torch.arange(1, 4.0), torch.arange(9, 0, -2)),
)
use("eye eye.m", lambda: (torch.eye(3), torch.eye(2, 5)))

# Reductions
use("sum sum.dim_IntList", lambda a: (a.sum(), a.sum((0, -1), True), a.sum(1, dtype=torch.float64)), cube)
use("sum any any.dim any.dims", lambda a: (a.sum(), a.any(), a.any(0), a.any((0, 1))), bools(5, 2))
use("all all.dim all.dims", lambda a: (a.all(), a.all(1), a.all((0,), True)), ids(3, 5, 2))
use("mean mean.dim", lambda a: (a.mean(), a.mean(-1, True)), x)
use("mean.dim", lambda a: a.mean(0, dtype=torch.float32), integers(5, 2))
use("prod prod.dim_int logsumexp", lambda a: (a.prod(), a.prod(0), a.logsumexp(0)), x)
use("max amax max.dim argmax", lambda a: (a.max(), a.amax(1), *a.max(0), a.argmax(), a.argmax(-1, True)), x)
use("min amin min.dim argmin", lambda a: (a.min(), a.amin(1), *a.min(0, True), a.argmin(0)), ids(2, 5, 2))
use("linalg_vector_norm", lambda a: [torch.linalg.vector_norm(a, p, 1) for p in (1, 2, torch.inf)], x)
use("var.correction std.correction", lambda a: (a.var(0), a.std(correction=0)), x)
use("var_mean.correction", lambda a: torch.var_mean(a, 0, keepdim=True), x)
use("std_mean.correction", lambda a: torch.std_mean(a, 0), x)
use("sum logsumexp", lambda a: (a.sum(dtype=torch.int32), a.logsumexp(0)), integers(5, dtype="int32"))
use("logsumexp", lambda a: a.detach().logsumexp(1, True), np.where(bools(5, 1), -np.inf, x).astype("f"))
use("cummax cummin", lambda a: (*a.cummax(0), *a.cummin(-1)), ids(3, 5, 2))
use("histc", lambda a: a.detach().histc(3, -1, 2), row)
use("cumsum", lambda a: (a.cumsum(-1), a.cumsum(0, dtype=torch.int32)), bools(5, 2))
use("cumsum cumprod logcumsumexp", lambda a: (a.cumsum(0), a.cumprod(1), a.logcumsumexp(0)), x)
use("sort sort.stable", lambda a: (*a.sort(), *a.sort(stable=True, dim=0, descending=True)), ids(3, 5, 3))
use("topk", lambda a: a.topk(2), floats(2, 12))

# Products
use("mm addmm", lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=0.5), floats(3), x, floats(2, 3))
use("bmm baddbmm", torch.baddbmm, floats(5, 2), cube, floats(2, 3, 2))
use("mv addmv dot", lambda c, a, b: (torch.addmv(c, a, b), c @ c), row, x, floats(2))

# Softmaxes and losses
use("_softmax _softmax_backward_data", lambda a: a.softmax(0), x)
use("_log_softmax _log_softmax_backward_data", lambda a: a.log_softmax(-1), x.T)
use(
    "_safe_softmax",
    lambda a: aten._safe_softmax(a, 1),
    np.where(np.arange(5)[:, None] == 1, -np.inf, x).astype("f"),
)
for reduction in ("none", "mean", "sum"):
    targets = np.array([2, -100, 0, -100, 1])
    weights = [positive(3)] if reduction != "mean" else []
    use(
        "nll_loss_forward nll_loss_backward",
        lambda a, t, *w, r=reduction: F.nll_loss(a, t, *(each.detach() for each in w), reduction=r),
        floats(5, 3),
        targets,
        *weights,
    )
    both("mse_loss", lambda a, b, r=reduction: F.mse_loss(a, b.detach(), reduction=r), row, floats(5))
use("nll_loss2d_forward nll_loss2d_backward", F.nll_loss, floats(2, 3, 5, 1), ids(3, 2, 5, 1))
both("huber_loss", lambda a, b: F.huber_loss(a, b.detach(), delta=0.5), row, floats(5))
both("smooth_l1_loss", lambda a, b: F.smooth_l1_loss(a, b.detach(), beta=2.0), row, floats(5))
both(
    "binary_cross_entropy",
    lambda a, b, w: F.binary_cross_entropy(a, b.detach(), w.detach()),
    *[positive(5, 2) for _ in "abw"],
)
use(
    "binary_cross_entropy_with_logits",
    lambda a, b, w: F.binary_cross_entropy_with_logits(a, b.detach(), pos_weight=w.detach()),
    x,
    positive(5, 2),
    positive(2),
)

# Norms
both("native_layer_norm", lambda a, w, b: F.layer_norm(a, (3,), w, b), cube, floats(3), floats(3))
both("native_layer_norm", lambda a: F.layer_norm(a, (5, 3)), cube)
both("native_group_norm", lambda a, w, b: F.group_norm(a, 2, w, b), floats(3, 4, 5), floats(4), floats(4))
both("native_group_norm", lambda a: F.group_norm(a, 1), cube)
both("_weight_norm_interface", lambda v, g: torch._weight_norm(v, g, 2), cube, floats(1, 1, 3))
statistics = [floats(5), floats(5), floats(5), positive(5)]
for name, function in {
    "_functional": lambda a, w, b, m, v: aten._native_batch_norm_legit_functional(
        a, w, b, m.detach(), v.detach(), True, 0.1, 1e-5
    ),
    "_no_training": lambda a, w, b, m, v: aten._native_batch_norm_legit_no_training(
        a, w, b, m.detach(), v.detach(), 0.1, 1e-5
    ),
    ".no_stats": lambda a, *_: aten._native_batch_norm_legit.no_stats(a, None, None, True, 0.1, 1e-5),
}.items():
    use(
        f"_native_batch_norm_legit{name} native_batch_norm_backward",
        lambda *given, f=function: f(*given)[0],
        cube,
        *statistics,
    )

# Indexing
use(
    "embedding embedding_dense_backward",
    lambda t, i: F.embedding(i, t, padding_idx=1),
    x,
    np.array([[1, 4, 4], [0, 1, 3]]),
)
use("index_select index_add", lambda a, i: a.index_select(1, i), cube, ids(5, 3))
use("gather scatter_add", lambda a, i: a.gather(0, i), x, ids(5, 3, 2))
use("gather", lambda a, i: a.gather(-1, i), x, ids(2, 3, 3))
distinct = np.array([[4, 0], [1, 2], [3, 4]])
use(
    "scatter.src scatter.value",
    lambda a, i, u: (a.scatter(0, i, u), a.scatter(0, i, 2.5)),
    x,
    distinct,
    floats(3, 2),
)
use(
    "scatter.reduce scatter.value_reduce",
    lambda a, i, u: (
        a.detach().scatter(0, i, u.detach(), reduce="multiply"),
        a.detach().scatter(0, i, 2, reduce="add"),
    ),
    x,
    distinct,
    y,
)
use(
    "scatter_reduce.two",
    lambda a, i, u: [a.scatter_reduce(0, i, u, r, include_self=r == "sum") for r in ("sum", "mean", "amax")],
    x,
    ids(5, 3, 2),
    floats(3, 2),
)
use(
    "index_copy index_add",
    lambda a, i, u: (a.index_copy(0, i, u), a.index_add(0, i, u, alpha=2)),
    x,
    distinct[:, 0],
    floats(3, 2),
)
use(
    "index_fill.int_Scalar index_fill.int_Tensor",
    lambda a, i, v: (a.index_fill(0, i, 2), a.index_fill(0, i, v)),
    x,
    ids(5, 3),
    floats(),
)
use("index.Tensor", lambda a, i: a[i], x, ids(5, 2, 3) - 2)
use("index.Tensor", lambda a, i, j: a[i, :, j], cube, ids(2, 3, 1), ids(3, 2))
use(
    "_unsafe_index.Tensor _unsafe_index_put",
    lambda a, i, j: aten._unsafe_index(a, [None, i, j]),
    cube,
    ids(5, 3, 1),
    ids(3, 2),
)
use("index_put", lambda a, i, u: a.index_put((i,), u, accumulate=True), x, ids(5, 2, 3), floats(2, 3, 2))
use("index_put", lambda a, i, u: aten.index_put(a, [None, i], u), cube, distinct[:, 0], floats(3))
use("index_put", lambda a, m, u: aten.index_put(a, [None, m], u), cube, bools(5), floats())

# Images
image = floats(2, 3, 7, 5)
for function, operands in [
    (lambda a, w, b: F.conv2d(a, w, b, 2, 1), (image, floats(2, 3, 3, 2), floats(2))),
    (lambda a, w: F.conv1d(a.detach(), w, dilation=2, groups=2), (floats(2, 4, 9), floats(6, 2, 3))),
    (lambda a, w, b: F.conv1d(a, w.detach(), b, padding=1, groups=5), (cube, floats(5, 1, 3), floats(5))),
    (lambda a, w, b: F.conv_transpose1d(a, w, b, 2, 1, 1), (floats(2, 3, 5), floats(3, 2, 3), floats(2))),
]:
    both("convolution", function, *operands)
both("max_pool2d_with_indices", lambda a: F.max_pool2d(a, 3, 2, 1, ceil_mode=True), image)
both("max_pool3d_with_indices", lambda a: F.max_pool3d(a, 2, dilation=(1, 2, 1)), image)
both("avg_pool2d", lambda a: F.avg_pool2d(a, 3, 2, 1, ceil_mode=True), floats(3, 6, 5))
both("avg_pool2d", lambda a: F.avg_pool2d(a, 2, padding=1, count_include_pad=False), floats(3, 6, 5))
both("avg_pool3d", lambda a: F.avg_pool3d(a, 2, divisor_override=3), image)
for rank in (2, 3):
    planes = floats(3, *(3, 7, 5)[-rank:])
    both(f"_adaptive_avg_pool{rank}d", lambda a, n=rank: getattr(F, f"adaptive_avg_pool{n}d")(a, 2), planes)
    both(f"adaptive_max_pool{rank}d", lambda a, n=rank: getattr(F, f"adaptive_max_pool{n}d")(a, 2), planes)
    both(
        f"grid_sampler_{rank}d",
        lambda a, g: F.grid_sample(a, g, align_corners=False),
        floats(2, 3, *[3] * rank),
        floats(2, *[1] * rank, rank, low=-1, high=1),
    )
for rank, prefix in enumerate(("", "bi", "tri"), 1):
    planes = floats(1, 3, *(2, 3, 5)[-rank:])
    both(f"reflection_pad{rank}d", lambda a, n=rank: F.pad(a, (2, 1, 0, 1, 1, 0)[: 2 * n], "reflect"), planes)
    both(
        f"replication_pad{rank}d",
        lambda a, n=rank: F.pad(a, (2, -1, 0, 1, 1, 0)[: 2 * n], "replicate"),
        planes,
    )
    both(f"upsample_nearest{rank}d", lambda a: F.interpolate(a, scale_factor=2), planes)
    both(
        f"upsample_{prefix}linear{rank}d",
        lambda a, p=prefix: F.interpolate(a, scale_factor=1.5, mode=f"{p}linear"),
        planes,
    )
both("upsample_bicubic2d", lambda a: F.interpolate(a, (4, 3), mode="bicubic", align_corners=True), image)
use("im2col col2im", lambda a: F.unfold(a, (2, 3), (2, 1), (1, 3), 2), image)
use("pixel_shuffle pixel_unshuffle", lambda a: F.pixel_shuffle(a, 2), floats(1, 8, 3, 1))
use("channel_shuffle", lambda a: F.channel_shuffle(a, 2), floats(3, 4, 1, 2))
