"""Costs beside throughput: a call's overhead, the import, growth with size, and subnormals."""

import importlib.util
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fastconv as fc
from benchmarks.harness import Contender, time_in_turns

IMPORT = """
import numpy, time
start = time.perf_counter()
import fastconv
print(time.perf_counter() - start)
"""


def _ones(*shape: int) -> np.ndarray:
    return np.ones(shape, np.float32)


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    call = partial(function, *arguments)
    call()  # or planning would be taken for the length of a call
    return time_in_turns([Contender("", call)], rounds=9)[0]


def _print_overheads() -> None:
    tiny = _ones(1, 1, 8, 8), _ones(1, 1, 3, 3)
    print(f"tiny conv2d: {_seconds(fc.conv2d, *tiny) * 1e6:.1f} µs")
    if importlib.util.find_spec("torch"):
        import torch

        seconds = _seconds(torch.nn.functional.conv2d, *map(torch.from_numpy, tiny))
        print(f"tiny conv2d in PyTorch: {seconds * 1e6:.1f} µs")
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5)]
    print(f"import, after NumPy: {statistics.median(imports) * 1e3:.0f} ms")


def _print_growth() -> None:
    dense, depthwise = _ones(32, 32, 3, 3), _ones(32, 1, 3, 3)
    layers: dict[str, Callable[[np.ndarray], Any]] = {
        "conv2d": lambda x: fc.conv2d(x, dense, padding=1),
        "conv2d_backward": lambda x: fc.conv2d_backward(x, x, dense, padding=1),
        "depthwise conv2d": lambda x: fc.conv2d(x, depthwise, groups=32),
        "max_pool2d": lambda x: fc.max_pool2d(x, 3, stride=2),
        "batch_norm_train": fc.batch_norm_train,
    }
    jobs = {name: (layer, _ones(8, 32, 128, 128), (0, 2, 3)) for name, layer in layers.items()}
    for side in (3, 63):
        blur = partial(fc.signal.convolve2d, in2=np.triu(_ones(side, side)), mode="same")
        jobs[f"convolve2d {side}x{side}"] = blur, _ones(2048, 2048), (0, 1)
    for name, (function, small, axes) in jobs.items():
        slowest = max(_seconds(function, small.repeat(10, axis)) for axis in axes)
        print(f"{name} at ten times the size: {slowest / _seconds(function, small):.1f}x the time")


def _print_subnormals() -> None:
    x = np.random.default_rng(0).standard_normal((4, 64, 56, 56), np.float32)
    for name, side, groups in ("3x3", 3, 1), ("1x1", 1, 1), ("depthwise", 3, 64):
        layer, shape = partial(fc.conv2d, x, groups=groups), (64, 64 // groups, side, side)
        usual, tiny = (_seconds(layer, np.full(shape, value, np.float32)) for value in (1, 1e-41))
        print(f"{name} conv2d with subnormal weights: {tiny / usual:.1f}x the time")


def main() -> None:
    _print_overheads()
    _print_growth()
    _print_subnormals()


if __name__ == "__main__":
    main()
