"""Activations and their backward ops, on the kernels of Paddle's."""

from typing import Any

import numpy as np

from distir.ops.aten.entries import define_op
from distir.ops.aten.pointwise import Function, define_pointwise, kernel_of
from distir.ops.kernel_helpers import sigmoid
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import axis_of, broadcast, dims_of, summing


def _backward(
    name: str, function: Function, tensors: str = "grad_output self", multipliers: str = ""
) -> None:
    """The slopes are finite, so a pending gradient passes."""
    grad = tensors.split()[0]
    define_pointwise(
        f"{name}_backward", function, tensors, linear=grad, multipliers=multipliers, gradient=True
    )


def _elu(self: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return scale * np.where(self > 0, self, alpha * np.expm1(np.minimum(self, 0) * input_scale))


def _elu_backward(
    grad_output: Any, alpha: float, scale: float, input_scale: float, is_result: bool, self_or_result: Any
) -> Any:
    y = self_or_result if is_result else _elu(self_or_result, alpha, scale, input_scale)
    return grad_output * np.where(self_or_result > 0, scale, input_scale * (y + alpha * scale))


define_pointwise("relu", lambda self: np.maximum(self, 0), bounded={0})
define_pointwise("threshold", lambda self, threshold, value: np.where(self <= threshold, value, self))
_backward("threshold", lambda grad_output, self, threshold: np.where(self <= threshold, 0, grad_output))
define_pointwise(
    "gelu", lambda self, approximate="none": kernel_of("gelu")(self, approximate=approximate == "tanh")
)
_backward(
    "gelu",
    lambda grad_output, self, approximate="none": kernel_of("gelu_grad")(
        self, grad_output, approximate=approximate == "tanh"
    ),
)
define_pointwise("silu", lambda self: kernel_of("silu")(self))
_backward("silu", lambda grad_output, self: kernel_of("swish_grad")(self, grad_output))
define_pointwise("mish", lambda self: kernel_of("mish")(self, **{"lambda": 20.0}))
_backward("mish", lambda grad_output, self: kernel_of("mish_grad")(self, grad_output, **{"lambda": 20.0}))
_backward(
    "sigmoid",
    lambda grad_output, output: kernel_of("sigmoid_grad")(output, grad_output),
    "grad_output output",
    "output",
)
_backward(
    "tanh",
    lambda grad_output, output: kernel_of("tanh_grad")(output, grad_output),
    "grad_output output",
    "output",
)
define_pointwise("hardswish", lambda self: kernel_of("hardswish")(self))
_backward("hardswish", lambda grad_output, self: kernel_of("hardswish_grad")(self, grad_output))
define_pointwise(
    "hardsigmoid", lambda self: kernel_of("hardsigmoid")(self, slope=1 / 6, offset=0.5), bounded=True
)
_backward("hardsigmoid", lambda grad_output, self: np.where(np.abs(self) < 3, grad_output / 6, 0))
define_pointwise("hardtanh", lambda self, min_val=-1, max_val=1: np.clip(self, min_val, max_val))
_backward(
    "hardtanh",
    lambda grad_output, self, min_val, max_val: kernel_of("hardtanh_grad")(
        self, grad_output, t_min=min_val, t_max=max_val
    ),
)
define_pointwise(
    "leaky_relu",
    lambda self, negative_slope=0.01: kernel_of("leaky_relu")(self, negative_slope=negative_slope),
)
_backward(
    "leaky_relu",
    lambda grad_output, self, negative_slope: np.where(self > 0, grad_output, grad_output * negative_slope),
)
define_pointwise("elu", _elu)
define_pointwise("celu", lambda self, alpha=1.0: _elu(self, alpha, 1, 1 / alpha))
_backward("elu", _elu_backward, "grad_output self_or_result", "self_or_result")
define_pointwise(
    "softplus", lambda self, beta=1, threshold=20: kernel_of("softplus")(self, beta=beta, threshold=threshold)
)
_backward(
    "softplus",
    lambda grad_output, self, beta, threshold: kernel_of("softplus_grad")(
        self, grad_output, beta=beta, threshold=threshold
    ),
)
define_pointwise("hardshrink", lambda self, lambd=0.5: np.where(np.abs(self) <= lambd, 0, self))
_backward(
    "hardshrink", lambda grad_out, self, lambd: np.where(np.abs(self) <= lambd, 0, grad_out), "grad_out self"
)
define_pointwise("softshrink", lambda self, lambd=0.5: kernel_of("softshrink")(self, threshold=lambd))
_backward("softshrink", lambda grad_output, self, lambd: np.where(np.abs(self) <= lambd, 0, grad_output))
define_pointwise(
    "logit_backward",
    lambda grad_output, self, eps=0: kernel_of("logit_grad")(self, grad_output, eps=eps),
    "grad_output self",
    gradient=True,
)
_backward("native_dropout", lambda grad_output, mask, scale: grad_output * mask * scale, "grad_output mask")
define_pointwise("_prelu_kernel", lambda self, weight: np.where(self > 0, self, self * weight), "self weight")


def _prelu_backward_rule(call: Call) -> Rule:
    """The slopes' gradient has the shape of the input, and a later op sums it."""
    operands, result = broadcast(*(call.tensor(at).shape for at in range(3)))
    return Rule(operands, [result, result])


define_op(
    "_prelu_kernel_backward",
    lambda grad, x, weight: (np.where(x > 0, grad, grad * weight), np.where(x > 0, 0, grad * x)),
    _prelu_backward_rule,
    gradient=True,
)


def _log_sigmoid_rule(call: Call) -> Rule:
    """The buffer has the input's shape on CPUs, and is empty elsewhere."""
    dims = dims_of(call.tensor(0).shape)
    slots = call.operands[2:] or (call.results or ())[1:]
    buffer = (0,) if any(getattr(slot, "shape", None) == (0,) for slot in slots) else dims
    if len(call.operands) == 1:
        return Rule([dims], [dims, buffer])
    return Rule([dims, dims, buffer], [dims], linear=summing(call.tensor(0), {0}))


define_op(
    "log_sigmoid_forward", lambda x: (kernel_of("logsigmoid")(x), np.exp(-np.abs(x))), _log_sigmoid_rule
)
define_op("log_sigmoid_backward", lambda grad, x, _: grad * sigmoid(-x), _log_sigmoid_rule, gradient=True)


def _glu(x: Any, *, dim: int = -1) -> Any:
    value, gate = np.split(x, 2, dim)
    return value * sigmoid(gate)


def _glu_backward(grad: Any, x: Any, *, dim: int) -> Any:
    value, gate = np.split(x, 2, dim)
    share = sigmoid(gate)
    return np.concatenate([grad * share, grad * value * share * (1 - share)], dim)


def _glu_rule(call: Call) -> Rule:
    shape = call.tensor(-1).shape
    dim = axis_of(call.attrs.get("dim", -1), len(shape))
    dims, half = dims_of(shape, {dim}), dims_of((*shape[:dim], shape[dim] // 2, *shape[dim + 1 :]), {dim})
    return Rule([dims], [half]) if len(call.operands) == 1 else Rule([half, dims], [dims])


define_op("glu", _glu, _glu_rule)
define_op("glu_backward", _glu_backward, _glu_rule, gradient=True)
