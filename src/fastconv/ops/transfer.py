"""Moving arrays between devices and libraries."""

import copyreg
from functools import partial
from operator import methodcaller
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from fastconv.arrays.array import Array
from fastconv.arrays.layout import Layout, memory_order
from fastconv.arrays.operators import NumpyOperators
from fastconv.ops.copies import copy
from fastconv.runtime.devices import canonical_device
from fastconv.runtime.inputs import as_array, device_of, import_dlpack, refuse_masked, speaks_dlpack
from fastconv.runtime.loading import publish
from fastconv.runtime.memory import checked_nbytes, empty, layout_of
from fastconv.runtime.recording import active_recorder, tracer, unrecorded


def assign(target: Any, values: Any) -> None:
    """Overwrite a dense array with host values. This is never part of a recording."""
    if not isinstance(target, Array):
        target[...] = values
        return
    layout = target._layout
    if not layout.is_dense(layout.channels_last):
        raise ValueError(f"target must be dense, got strides {layout.strides} for {layout.shape}")
    if layout.size:
        order = memory_order(target.ndim, layout.channels_last)
        source = np.broadcast_to(values, layout.shape).transpose(order)
        target._storage.backend.upload(np.ascontiguousarray(source, layout.dtype), target._buffer)


def upload(values: np.ndarray, device: str, channels_last: bool) -> Array:
    if values.dtype.kind not in "biufc" or values.dtype.char in "gG":
        raise TypeError(f"x must hold numbers of at most 64 bits on {device}, got {values.dtype}")
    dtype = values.dtype.newbyteorder("=")
    with unrecorded():
        array: Array = empty(values.shape, dtype, device, channels_last=channels_last)
    assign(array, values)
    if active_recorder() is None and tracer.get() is None:
        return array
    # Each replay starts from a copy, in case the function writes to the array.
    if tracer.get() is not None:
        return cast(Array, copy(array))
    words = Layout.dense((checked_nbytes(array._layout, device) // 4,), np.dtype(np.float32))
    return Array(copy(Array(array._storage, words))._storage, array._layout)


def asarray(x: Any, *, device: str | None = None, dtype: DTypeLike | None = None) -> Any:
    """Put an array on a device, copying only if it must move or change type.

    Parameters
    ----------
    x : array_like
        A NumPy array, an `Array`, a nested list, or another library's DLPack tensor.
    device : str, optional
        One of `devices()`. By default `x` stays where it is.
    dtype : dtype, optional
        By default `x` keeps its type. Conversions are made on the host. Python integers that it
        cannot hold are a ValueError.

    Returns
    -------
    numpy.ndarray or Array
        A NumPy array for "cpu". A channels-last image stays channels-last.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.asarray([1, 2], device="cpu", dtype="float32")
    array([1., 2.], dtype=float32)
    """
    array = as_array("x", x)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"x must hold numbers, got {array.dtype}")
    target = device_of(array) if device is None else canonical_device(device)
    wanted = array.dtype if dtype is None else np.dtype(dtype)
    if wanted.kind not in "biufc" or (array.dtype.kind == "c" and wanted.kind != "c"):
        raise TypeError(f"dtype must be a numeric type that can hold {array.dtype}, got {wanted}")
    if target == device_of(array) and wanted == array.dtype:
        return array
    if type(array) is not Array and isinstance(array, NumpyOperators):  # it is being traced
        if target != device_of(array):
            raise TypeError(f"asarray cannot move a traced array to {target}; move the result")
        return cast(Any, array).astype(wanted)
    channels_last = layout_of(array).channels_last
    values = (array.numpy() if isinstance(array, Array) else array).astype(wanted, copy=False)
    # An array wraps, as in NumPy, but Python's own integers have no width to wrap at.
    integers = {array.dtype.kind, wanted.kind} <= {"i", "u"}
    if integers and isinstance(x, int | list | tuple) and not np.array_equal(values, array):
        raise ValueError(f"x holds integers that {wanted} cannot")
    return values if target == "cpu" else upload(values, target, channels_last)


def from_dlpack(x: Any) -> Any:
    """Share another library's tensor, with no copy and in the same memory order.

    An operation on the result does not wait for its work, as one on the GPU tensor itself does, so
    call `synchronize` before the owner writes to it. PyTorch's autograd cannot notice a write
    through the result. Only a view that PyTorch has yet to negate or conjugate is copied.

    Parameters
    ----------
    x : object with ``__dlpack__``
        Such as a PyTorch, CuPy or JAX array, on the CPU or on CUDA.

    Returns
    -------
    numpy.ndarray or Array

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> x = np.ones(3)
    >>> np.shares_memory(fc.from_dlpack(x), x)
    True
    """
    if not speaks_dlpack(x):
        raise TypeError(f"x must have __dlpack__ and __dlpack_device__, got {type(x).__name__}")
    refuse_masked("x", x)
    return x if isinstance(x, Array | np.ndarray) else import_dlpack("x", x)


def _reduce(array: Array) -> Any:
    """Pickles name only public functions. NumPy's own would lose the channels-last order."""
    if not array._layout.channels_last:
        return partial(asarray, device=array.device), (np.asarray(array.numpy(), order="C"),)
    order = memory_order(array.ndim, channels_last=True)
    return methodcaller("transpose", *map(order.index, range(array.ndim))), (
        array.transpose(order),
    )


publish("fastconv", asarray)
copyreg.pickle(Array, _reduce)
