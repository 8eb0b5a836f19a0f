"""Transforms of Dask arrays, a chunk at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv.fft._request import Request


def transform_chunks(
    transform: Callable[[np.ndarray], np.ndarray], x: Any, request: Request, dtype: np.dtype
) -> Any:
    """Chunks along the transformed axes are joined, and those of the other axes kept."""
    whole = x.rechunk(dict.fromkeys(request.axes, -1))
    chunks = [
        (request.result_shape[axis],) if axis in request.axes else sizes
        for axis, sizes in enumerate(whole.chunks)
    ]
    return whole.map_blocks(transform, chunks=chunks, meta=np.empty((0,) * x.ndim, dtype))
