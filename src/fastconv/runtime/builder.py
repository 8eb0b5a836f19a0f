"""Planning a call: an operation describes its work to a builder, once for each shape."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastconv.arrays.layout import Layout, Shape
from fastconv.arrays.parts import part
from fastconv.arrays.tensor import Overlap, Tensor, require_shape
from fastconv.runtime.arena import Arena
from fastconv.runtime.backend import Backend, FusingBackend, Kernel, Label, Launch, Operand
from fastconv.runtime.cache import Cache
from fastconv.runtime.loading import delaying_fork
from fastconv.runtime.memory import checked_nbytes
from fastconv.runtime.options import current_options
from fastconv.runtime.program import NumpyCopy, Program, Results, assemble
from fastconv.runtime.strided import arranged, inverse, leading_order
from fastconv.specs.activation import Activation
from fastconv.specs.elementwise import (
    MAX_INPUTS,
    MAX_RANK,
    MAX_TERMS,
    Copy,
    Elementwise,
    Expression,
    Term,
    conversion,
    filling,
    formula,
    is_supported,
)

FLOAT32 = np.dtype(np.float32)
PLANS_KEPT = 512

kernels: Cache[Kernel] = Cache(PLANS_KEPT)


def layer_result_type(*dtypes: np.dtype) -> np.dtype:
    """The widest of the inputs' types, where bools and integers count as float32."""
    return np.result_type(*(dtype if dtype.kind == "f" else FLOAT32 for dtype in dtypes))


def kernel_for(backend: Backend, spec: Any) -> Kernel:
    kernel = kernels.get((backend, spec))
    if kernel is None:
        with delaying_fork():  # planners are imported on first use
            kernel = backend.plan(spec)
        kernels.put((backend, spec), kernel, getattr(kernel, "nbytes", 0))
    return kernel


class Use(NamedTuple):
    """An operand of `ProgramBuilder.run` that departs from its spec's type or memory order."""

    tensor: Tensor | None
    dtype: np.dtype | None = None
    channels_last: bool | None = None
    updated: bool = False  # an output that the kernel also reads


class ProgramBuilder:
    """Collects the allocations and launches of calls, adding the copies that they need."""

    dtype: np.dtype  # what kernels compute in; set by `choose_type`
    result_dtype: np.dtype

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.on_host = backend.device == "cpu"
        self.options = current_options()
        self.label = Label("", ())
        self.layouts: dict[int, Layout] = {}  # of every slot
        self.steps: list[Launch] = []  # with specs in place of kernels, until `finish`
        self._copies: dict[int, dict[tuple[Tensor, np.dtype, bool], Tensor]] = {}  # by source slot
        self._copied_from: dict[int, int] = {}
        self._outputs: dict[Tensor, Tensor] = {}  # stand-in -> the caller's array

    def argument(self, name: str, layout: Layout, **facts: Any) -> Tensor:
        """A slot for an array that the program will be given."""
        slot = len(self.layouts)
        self.layouts[slot] = layout
        return Tensor(name, slot, *layout, **facts)

    def choose_type(self, *tensors: Tensor | None) -> None:
        """Apply the layers' type rule to the inputs."""
        types = []
        for tensor in filter(None, tensors):
            dtype = tensor.dtype
            if not self.on_host and dtype != FLOAT32:
                raise TypeError(
                    f"{tensor.name} must be float32 on {self.backend.device}, got {dtype}"
                )
            if dtype.kind not in "biuf" or dtype.char == "g":
                raise TypeError(
                    f"{tensor.name} must hold bools, integers or floats of at most 64 bits, "
                    f"got {dtype}"
                )
            types.append(dtype)
        self.result_dtype = layer_result_type(*types)
        self.dtype = np.promote_types(self.result_dtype, FLOAT32)

    def require_floats(self, *tensors: Tensor) -> None:
        """Apply the type rule of `signal` and `fft`, by which only the host converts its inputs."""
        if self.on_host:
            return
        if {tensor.dtype.char.lower() for tensor in tensors} not in ({"f"}, {"d"}):
            names = " and ".join(tensor.name for tensor in tensors)
            raise TypeError(
                f"on {self.backend.device}, {names} must hold floats or complex numbers of one "
                f"precision, 32 or 64 bits, got {' and '.join(str(x.dtype) for x in tensors)}"
            )

    def new(
        self, shape: Shape, channels_last: bool = False, dtype: np.dtype | None = None
    ) -> Tensor:
        """A dense array, by default of the type that kernels compute in."""
        layout = Layout.dense(shape, self.dtype if dtype is None else dtype, channels_last)
        checked_nbytes(layout, self.backend.device)
        return self.argument("result", layout)

    def result(
        self,
        shape: Shape,
        channels_last: bool = False,
        out: Tensor | None = None,
        *,
        updated: bool = False,
        pointwise: bool = False,
        c_order: bool = False,
    ) -> Tensor:
        """Where to write a result: `out` if that is safe, else a new array that ends up in it.

        An `updated` result starts with out's values, or zeros. A `pointwise` one may be the same
        view as an input. A `c_order` one can be reshaped.
        """
        if out is None:
            fresh = self.new(shape, channels_last, self.result_dtype)
            if updated:
                self.fill(fresh, 0.0)
            return fresh
        require_shape(shape, "the result's", out)
        if out.dtype.newbyteorder("=") != self.result_dtype:
            raise TypeError(
                f"{out.name} must be {self.result_dtype}, the result's type, got {out.dtype}"
            )
        return self.target(out, updated=updated, pointwise=pointwise, c_order=c_order)

    def target(
        self, out: Tensor, *, updated: bool = False, pointwise: bool = False, c_order: bool = False
    ) -> Tensor:
        """As `result`, for an `out` whose shape and type are already known to be right."""
        if not out.writable:
            raise ValueError(f"{out.name} is written to, but is read-only")
        if out.layout.may_overlap_itself:
            raise ValueError(
                f"{out.name} is written to, so its elements must not overlap, "
                f"got strides {out.strides} for shape {out.shape}"
            )
        safe = out.overlap <= (Overlap.SAME_VIEW if pointwise else Overlap.NONE)
        if safe and (out.layout.is_dense() or not c_order):
            return out
        stand_in = self.new(out.shape, out.layout.channels_last and not c_order, out.dtype)
        if updated:
            self.copy(out, stand_in)
        self._outputs[stand_in] = out
        return stand_in

    def dense(
        self, tensor: Tensor, channels_last: bool = False, dtype: np.dtype | None = None
    ) -> Tensor:
        """The tensor itself if it is dense, in that order and of that type; else a copy."""
        dtype = self.dtype if dtype is None else dtype
        if tensor.is_plain(dtype) and tensor.layout.is_dense(channels_last):
            return tensor
        key = tensor, dtype, channels_last
        if (known := self._copies.get(tensor.slot, {}).get(key)) is not None:
            return known
        made = self.new(tensor.shape, channels_last, dtype)
        self.copy(tensor, made)
        self._copies.setdefault(tensor.slot, {})[key] = made
        self._copied_from[made.slot] = tensor.slot
        return made

    def has_copied(self, slots: Sequence[int]) -> bool:
        """Whether `dense` has a copy to share, of any of these."""
        return not self._copies.keys().isdisjoint(slots)

    def plain(self, tensor: Tensor) -> Tensor:
        """The tensor with any strides that a kernel can address."""
        if tensor.is_plain(self.dtype):
            return tensor
        return self.dense(tensor, tensor.layout.channels_last)

    def launch(self, spec: Any, *operands: Tensor | None, outputs: int = 1) -> None:
        """Launch a spec, or a kernel, on exactly these operands. It writes the last `outputs`."""
        first = len(operands) - outputs
        marked = [x and Operand(x.slot, x.offset, i >= first) for i, x in enumerate(operands)]
        self.steps.append(Launch(spec, tuple(marked), self.label))
        # A copy can serve again only while neither it nor its source has changed.
        for tensor in filter(None, operands[first:]):
            self._copies.pop(tensor.slot, None)
            self._copies.pop(self._copied_from.get(tensor.slot, -1), None)

    def run(
        self,
        spec: Any,
        inputs: Sequence[Tensor | Use | None],
        outputs: Sequence[Tensor | Use | None],
    ) -> None:
        """Launch a spec whose operands are dense, copying to and from any that are not.

        Its 4-D and 5-D operands are images, and go through channels-last if the back end must.
        """
        channels_last = getattr(spec, "channels_last", None)
        if channels_last is False and not self.backend.supports(spec):
            spec, channels_last = replace(spec, channels_last=True), True
        operands: list[Tensor | None] = []
        staged = []
        for place, item in enumerate([*inputs, *outputs]):
            tensor, dtype, order, updated = item if isinstance(item, Use) else Use(item)
            if tensor is None:
                operands.append(None)
                continue
            dtype = spec.dtype if dtype is None else dtype
            order = bool(channels_last and tensor.ndim >= 4) if order is None else order
            if place < len(inputs) or updated:
                operand = self.dense(tensor, order, dtype)
            elif tensor.is_plain(dtype) and tensor.layout.is_dense(order):
                operand = tensor
            else:
                operand = self.new(tensor.shape, order, dtype)
            if place >= len(inputs) and operand is not tensor:
                staged.append((operand, tensor))
            operands.append(operand)
        self.launch(spec, *operands, outputs=len(outputs))
        for operand, tensor in staged:
            self.copy(operand, tensor)

    def ordered(self, shape: Shape, order: Shape, dtype: np.dtype) -> Tensor:
        """A dense array whose axes lie in this order, from the slowest to the fastest."""
        stored = Layout.dense([shape[axis] for axis in order], dtype)
        checked_nbytes(stored, self.backend.device)
        strides = tuple([stored.strides[place] for place in inverse(order)])
        return self.argument("result", Layout(shape, strides, dtype))

    def like(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        """A dense array of a tensor's shape and memory order."""
        return self.ordered(tensor.shape, leading_order(tensor.ndim, [tensor]), dtype)

    def converted(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        """The tensor itself if a kernel can address it as `dtype`, else a copy in its order."""
        if tensor.is_plain(dtype):
            return tensor
        self.copy(tensor, made := self.like(tensor, dtype))
        return made

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Broadcast `source` into `target`, converting its type."""
        if target.size == 0:
            return
        pair, dtype = (source, target), target.dtype
        native = all(x.dtype.isnative and x.is_plain(x.dtype) for x in pair)
        native = native and (target.ndim <= MAX_RANK or not self.on_host)
        if native and source.dtype == dtype and dtype.itemsize in (4, 8, 16):
            shape, (x_strides, y_strides), views = arranged([source], target)
            spec = Copy(shape=shape, x_strides=x_strides, y_strides=y_strides, dtype=dtype)
            self.launch(spec, *views)
        elif native and is_supported(source.dtype) and is_supported(dtype):
            self.evaluate(conversion(source.dtype, dtype), [source], target)
        elif self.on_host:
            source = source.broadcast(target.shape)
            self.launch(NumpyCopy(source.layout, target.layout), source, target)
        else:
            raise TypeError(
                f"{source.name} cannot be converted from {source.dtype} to {dtype} on "
                f"{self.backend.device}, which only moves complex numbers"
            )

    def fill(self, target: Tensor, value: float) -> None:
        if target.dtype.kind == "c":
            self.fill(part(target, 1), 0.0)
            target = part(target, 0)
        dtype = target.dtype.newbyteorder("=")
        self.evaluate(filling(value, dtype if is_supported(dtype) else self.dtype), [], target)

    def apply(self, function: str | Activation, *arguments: Tensor | float, out: Tensor) -> None:
        """One function of `specs.elementwise`, in the type that kernels compute in."""
        constants = (None if isinstance(x, Tensor) else x for x in arguments)
        inputs = [x for x in arguments if isinstance(x, Tensor)]
        self.evaluate(formula(function, self.dtype, *constants), inputs, out)

    def evaluate(self, expression: Expression, inputs: Sequence[Tensor], y: Tensor) -> None:
        """One pass over y, with the inputs broadcast to it. It may leave some of them unread."""
        if y.size == 0:
            return
        terms, read = list(expression), []
        for index, term in enumerate(expression):
            if term.function == "input":
                read.append(self.converted(inputs[term.parameters[0]], term.dtype))
                terms[index] = Term("input", (), term.dtype, (len(read) - 1,))
        if len(read) > MAX_INPUTS or len(terms) > MAX_TERMS:
            raise ValueError(
                f"an expression may have {MAX_INPUTS} inputs and {MAX_TERMS} terms, "
                f"got {len(read)} and {len(terms)}"
            )
        target = y if y.is_plain(terms[-1].dtype) else self.like(y, terms[-1].dtype)
        shape, (*strides, y_strides), views = arranged(read, target)
        spec = Elementwise(
            expression=tuple(terms), shape=shape, input_strides=tuple(strides), y_strides=y_strides
        )
        self.launch(spec, *views)
        if target is not y:
            self.copy(target, y)

    def end_call(self, results: Results) -> Results:
        """Move what one call wrote to stand-ins into the caller's arrays, which it returns."""
        outputs, self._outputs = self._outputs, {}
        for stand_in, out in outputs.items():
            self.copy(stand_in, out)
        if not outputs or results is None:
            return results
        if isinstance(results, tuple):
            return tuple(tensor and outputs.get(tensor, tensor) for tensor in results)
        return outputs.get(results, results)

    def finish(
        self,
        arguments: Sequence[int],
        results: Results,
        arena: Arena | None = None,
        kept: Collection[int] = (),
    ) -> Program:
        """Choose the kernels, and make a program of the launches so far, as `assemble` does."""
        if not self.on_host and isinstance(self.backend, FusingBackend):
            given = filter(None, results if isinstance(results, tuple) else (results,))
            outliving = {*kept, *(tensor.slot for tensor in given)}
            self.steps = self.backend.fuse(self.steps, self.layouts, set(arguments), outliving)
        launches = [
            Launch(spec if hasattr(spec, "launch") else kernel_for(self.backend, spec), uses, label)
            for spec, uses, label in self.steps
        ]
        self.steps, self._copies, self._copied_from = [], {}, {}
        return assemble(self.backend, arguments, self.layouts, launches, results, arena, kept)
