"""Activations, and the softmaxes."""

import math
from typing import Any

import numpy as np

from fastconv.onnx._ir import Node, Operator
from fastconv.onnx._operators.arithmetic import combine, elementwise
from fastconv.onnx._operators.table import operator
from fastconv.onnx._values import on_host
from fastconv.ops.pointwise import activate
from fastconv.ops.softmax import softmax
from fastconv.specs.activation import Activation
from fastconv.specs.arguments import as_axis, as_choice

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def with_rank(x: Any, rank: int) -> Any:
    """What broadcasting with a constant of that rank, and of one element, would have left."""
    return x if x.ndim >= rank else x.reshape((1,) * (rank - x.ndim) + x.shape)


def _activated(x: Any, /, *, _activation: Activation, _rank: int = 0) -> Any:
    if x.dtype.kind != "f":
        if _activation.name != "relu":
            raise ValueError("it takes only floats")
        return np.maximum(x, 0)
    if _activation.name == "tanh" and x.dtype == np.float64:  # which a GPU's layers refuse
        return with_rank(np.tanh(x), _rank)
    return with_rank(activate(x, _activation), _rank)


# Whatever is one of the kernels' own activations becomes this when the model is opened.
ACTIVATE = Operator("activation", _activated)


def activation_of(node: Node, constants: dict[str, np.ndarray]) -> Activation | None:
    """The kernels' own activation that a node applies, if it is one."""
    get = node.attributes.get
    if node.op in ("Relu", "Sigmoid", "Tanh", "HardSwish"):
        return Activation(node.op.lower())
    if node.op == "LeakyRelu" and math.isfinite(alpha := get("alpha", 0.01)):
        return Activation("leaky_relu", alpha)
    if node.op == "HardSigmoid" and math.isfinite(
        sum(line := (get("alpha", 0.2), get("beta", 0.5)))
    ):
        return Activation("hardsigmoid", *line)
    if node.op == "Gelu" and (form := get("approximate", "none")) in _GELUS:
        return Activation(_GELUS[form])
    if node.op == "Swish" and get("alpha", 1.0) == 1:
        return Activation("silu")
    if node.op == "Clip":
        bounds = [get(key, constants.get(node.input(i))) for i, key in ((1, "min"), (2, "max"))]
        arrays = [np.asarray(bound) for bound in bounds]
        if [x.item() if x.size == 1 and x.dtype.kind == "f" else None for x in arrays] == [0, 6]:
            return Activation("relu6")
    return None


def _register_plain(name: str) -> None:
    @operator(name)
    def plain(x: Any, /) -> Any:
        return _activated(x, _activation=Activation(name.lower()))


for _name in ("Relu", "Sigmoid", "Tanh", "HardSwish"):
    _register_plain(_name)


@operator("LeakyRelu")
def leaky_relu(x: Any, /, *, alpha: float = 0.01) -> Any:
    return activate(x, Activation("leaky_relu", alpha))


@operator("HardSigmoid")
def hard_sigmoid(x: Any, /, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return activate(x, Activation("hardsigmoid", alpha, beta))


@operator("Gelu")
def gelu(x: Any, /, *, approximate: str = "none") -> Any:
    return activate(x, _GELUS[as_choice("approximate", approximate, tuple(_GELUS))])


@operator("Swish")
def swish(x: Any, /, *, alpha: float = 1.0) -> Any:
    return x * activate(x * alpha, "sigmoid")


@operator("Clip")
def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    for function, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            bound = bound if hasattr(bound, "dtype") else np.array(bound, x.dtype)
            x = combine(function, x, bound.reshape(()))
    return x


@operator("PRelu")
def prelu(x: Any, slope: Any, /) -> Any:
    return np.where(x < 0, combine("multiply", x, slope), x)


def _expm1(x: Any) -> Any:
    """For x <= 0, by a tanh, which keeps the precision that exp(x) - 1 loses near zero."""
    half = np.tanh(x * 0.5)
    return 2 * half / (1 - half)


@operator("Elu")
def elu(x: Any, /, *, alpha: float = 1.0) -> Any:
    return np.where(x < 0, alpha * _expm1(np.minimum(x, 0)), x)


@operator("Selu")
def selu(x: Any, /, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Any:
    return gamma * elu(x, alpha=alpha)


@operator("Celu")
def celu(x: Any, /, *, alpha: float = 1.0) -> Any:
    return np.where(x < 0, alpha * _expm1(np.minimum(x, 0) / alpha), x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Any, /, *, alpha: float = 1.0) -> Any:
    return np.where(x > alpha, x, 0)


@operator("Softplus")
def softplus(x: Any, /) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


@operator("Softsign")
def softsign(x: Any, /) -> Any:
    return x / (1 + abs(x))


@operator("Mish")
def mish(x: Any, /) -> Any:
    return x * np.tanh(softplus(x))


def _log_softmax(x: Any, axis: int) -> Any:
    """The sum leaves out the 1 of its largest term, so that results near 0 keep their digits."""
    if not x.size:
        return x
    shifted = x - np.max(x, axis, keepdims=True)
    is_peak = (shifted == 0).astype(x.dtype)
    others = np.sum(np.exp(shifted) - is_peak, axis, keepdims=True)
    return shifted - np.log1p(others + (np.sum(is_peak, axis, keepdims=True) - 1))


def _register_softmax(name: str, function: Any) -> None:
    @operator(name)
    def over_all_later_axes(x: Any, /, *, axis: int = 1) -> Any:
        axis = as_axis("axis", axis, x.ndim)
        if axis == x.ndim - 1:
            return function(x, axis)
        rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
        return function(rows, 1).reshape(x.shape)

    @operator(name, since=13)
    def over_one_axis(x: Any, /, *, axis: int = -1) -> Any:
        return function(x, axis)


_register_softmax("Softmax", softmax)
_register_softmax("LogSoftmax", _log_softmax)


@operator("Dropout", reads=(1, 2), folds=False)
def dropout(
    x: Any, /, ratio: Any = None, training_mode: Any = None, *, seed: int | None = None
) -> Any:
    share = 0.5 if ratio is None else float(np.asarray(ratio).item())
    if training_mode is None or not training_mode or not share:
        return x, np.broadcast_to(True, x.shape)
    if not 0 < share < 1:
        raise ValueError(f"its ratio must be at least 0 and less than 1, got {share}")
    # The standard's own cases draw from NumPy's old generator.
    random = np.random.RandomState(None if seed is None else seed % 2**32)
    mask = on_host("Dropout", lambda: random.uniform(0, 1, x.shape) >= share, (), x.shape, bool)
    return elementwise("multiply", x, mask.astype(x.dtype)) / (1 - share), mask
