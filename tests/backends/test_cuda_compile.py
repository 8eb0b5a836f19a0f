"""Every CUDA kernel compiles for three generations of card, and the disk cache is robust."""

import re
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_specs import A100, FLOAT32, H100, PASSES, T4, axis, conv, narrowed, steps

import fastconv as fc
from fastconv.cuda import compiler
from fastconv.cuda.planning import windows
from fastconv.cuda.planning.steps import Program
from fastconv.specs import loss, norm, optim
from fastconv.specs.boundary import Boundary
from fastconv.specs.conv import ConvForward, ConvInputGradient, ConvWeightGradient
from fastconv.specs.elementwise import Copy, Elementwise, Terms, formula
from fastconv.specs.fft import Fft
from fastconv.specs.filter import Filter
from fastconv.specs.matmul import Matmul
from fastconv.specs.nd_filter import NdFilter, Pass, Pixels, Slide
from fastconv.specs.random import RandomMask
from fastconv.specs.reduce import Gather, Reduce
from fastconv.specs.resample import Resample, Stretch

pytest.importorskip("cuda.bindings", reason="needs `pip install '.[cuda]'`")

GELU = fc.Activation("gelu")
FLOAT64 = np.dtype(np.float64)
MAP_BYTES = {"tma_correlate.cu": 4 * 128, "tma_gradient.cu": 2 * 128}
SMALL = Program("hermitian.cu", (("ELEMENT", "float"),))


def layer_specs(card):
    """Between them, every way of loading, storing and multiplying, and every tile."""
    yield conv(ConvForward, 128, 128, 3)
    yield conv(ConvForward, 32, 32, 3, groups=4, precision="tf32")
    yield conv(ConvForward, 3, 16, 3, channels_last=False, activation=GELU)
    yield conv(ConvInputGradient, 3, 32, 3, 2, precision="fp16", weights_channels_last=False)
    yield conv(ConvWeightGradient, 16, 32, 3, precision="tf32")
    if card is not T4:  # which has no 16-bit products, and no patches
        yield conv(ConvForward, 3, 32, 3)
        yield conv(ConvWeightGradient, 3, 8, 3)
        yield narrowed(conv(ConvForward, 16, 16, 3, precision="fp16"), card, "fp16")
        yield narrowed(conv(ConvWeightGradient, 32, 32, 3, precision="bf16"), card, "fp16")
    yield conv(ConvWeightGradient, 8, 8, 3, algorithm="direct")
    yield conv(ConvWeightGradient, 3, 12, 3)
    strides = {"a_strides": (1, 50), "b_strides": (1, 7)}
    modes = {"algorithm": "auto", "precision": "float32"}
    yield Matmul(batch=(), m=50, k=7, n=31, dtype=FLOAT32, **strides, **modes)
    for kind, kernel, stride in zip(PASSES, (5, 3, 3), (1, 2, 1), strict=True):
        yield narrowed(conv(kind, 8, 8, kernel, stride, groups=8, precision="bf16"), card)

    images = {"batch": 2, "channels": 8, "dtype": FLOAT32, "channels_last": True}
    sides = {"rows": axis(9, 3), "cols": axis(9, 3)}
    for kind in windows.KERNELS:
        options = {"divisor": "inside", "padding_mode": "reflect"}
        yield kind(**images, **sides, **{k: v for k, v in options.items() if hasattr(kind, k)})
    flags = {"weight": True, "bias": True}
    running = {"running_mean": True, "running_var": True, "momentum": 0.1}
    fused = {"residual": True, "activation": None}
    yield narrowed(
        norm.BatchNormTrain(**images, **flags, **running, **fused, pixels=9, eps=1e-5), card
    )
    yield narrowed(norm.GlobalAvgPool(**images, pixels=9), card)
    wanted = {"training": True, "dx": True, "dweight": True, "dbias": True}
    images["channels_last"] = False
    yield norm.BatchNormBackward(**images, **flags, **wanted, pixels=9, activation=GELU)
    yield loss.Softmax(outer=2, length=3, inner=1, dtype=FLOAT32)
    yield loss.CrossEntropy(outer=2, length=3, inner=1, dtype=FLOAT32, label_dtype=np.dtype("i8"))
    yield norm.LayerNorm(rows=5, length=8, dtype=FLOAT32, eps=1e-5, **flags)
    yield RandomMask(**images, pixels=9, threshold=2**31)
    yield Resample(**images, axes=(Stretch("linear", 3, 6, 0.5),) * 3, backward=True)
    if card.arch == 90:  # it compiles channels.cu once more
        yield norm.GroupNorm(**images, **flags, pixels=9, groups=2, eps=1e-5, activation=None)
    yield optim.SgdStep(sizes=(5, 9), dtype=FLOAT32, momentum=True, nesterov=False)
    yield optim.AdamWStep(sizes=(5, 9), dtype=FLOAT32)


def signal_specs(card):
    yield Copy(shape=(8,), x_strides=(2,), y_strides=(1,), dtype=np.dtype(np.complex128))
    terms, half, int64 = Terms(), np.dtype(np.float16), np.dtype(np.int64)
    x = terms.cast(terms.apply("power", terms.input(0, int64), terms.constant(3, int64)), half)
    x = terms.activate(x, GELU, grad=terms.cast(terms.input(1, FLOAT64), half))
    strides = {"input_strides": ((2,), (1,)), "y_strides": (1,)}
    yield Elementwise(expression=terms.expression(terms.cast(x, int64)), shape=(8,), **strides)
    sizes, types = {"outer": 2, "length": 9, "inner": 3}, {"x_dtype": half, "y_dtype": FLOAT32}
    yield Reduce(function="sum", chunk=9, dtype=FLOAT32, **sizes, **types)
    if card is not T4:
        product = formula("multiply", FLOAT32, None, None)
        yield narrowed(Elementwise(expression=product, shape=(8,), **strides), card)
        types["x_dtype"] = FLOAT32
        yield narrowed(Reduce(function="max", chunk=9, dtype=FLOAT32, **sizes, **types), card)
    yield Gather(count=4, dtype=half, **sizes)
    for size, dtype in ((100, FLOAT32), (5, FLOAT64)):
        options = {"flip": True, "boundary": "wrap", "fill": 0, "method": "fft", "guarded": True}
        yield Filter(axes=(axis(size, 3),) * 2, dtype=dtype, **options)
    photo = Pixels((40, 50, 3), (150, 3, 1), np.dtype(np.uint8))
    slides = [Slide(axis, 3, 1, Boundary.SYMM) for axis in (0, 1)]
    for term in ([Pass((slide,), 0) for slide in slides], [Pass(tuple(slides), 0)]):
        yield NdFilter(x=photo, y=photo, terms=(tuple(term),), taps_dtype=FLOAT32, dtype=FLOAT32)
    for side, real, inverse in ((32, True, False), (64, False, True), (30, True, True)):
        options = {"inner": 1, "scale": 0.5, "dtype": FLOAT32}
        yield Fft(batch=3, lengths=(side, side), real=real, inverse=inverse, **options)


def parameter_bytes(cubin, entry):
    """The size of a kernel's parameters, from its section of attributes in the ELF file."""
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    size, count, names = struct.unpack_from("<HHH", cubin, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + i * size) for i in range(count)]
    wanted = f".nv.info.{entry}\0".encode()
    ((_, at, length),) = (
        s for s in sections if cubin.startswith(wanted, sections[names][1] + s[0])
    )
    end, total = at + length, 0
    while at < end:
        form, attribute, value = struct.unpack_from("<BBH", cubin, at)
        if attribute == 0x17:  # EIATTR_KPARAM_INFO
            total += struct.unpack_from("<I", cubin, at + 12)[0] >> 18
        at += 4 + (value if form == 4 else 0)
    return total


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("specs", [layer_specs, signal_specs])
@pytest.mark.parametrize("card", [T4, A100, H100], ids=lambda card: f"sm_{card.arch}")
def test_kernels_compile_and_take_the_arguments_that_plans_give(card, specs):
    for spec in specs(card):
        for step in steps(spec, card):
            given = (
                8 * len(step.reads + step.writes)
                + len(step.parameters)
                + MAP_BYTES.get(step.program.source, 0) * step.entry.startswith("gemm")
            )
            assert parameter_bytes(compiler.build(step.program, card.arch), step.entry) == given


def test_those_specs_reach_every_source_file():
    specs = [*layer_specs(H100), *signal_specs(H100)]
    reached = {step.program.source for spec in specs for step in steps(spec, H100)}
    assert reached == {name for name in compiler.sources() if name.endswith(".cu")}


def test_no_unrolled_loop_is_the_bare_body_of_a_constant_branch():
    """NVRTC can discard the next loop with it, which the stand-in's compiler does not."""
    bare = re.compile(rb"if constexpr \([^;{]*\)\s+(EACH|UNROLL|ROLLED)")
    assert bare.search(b"if constexpr (SPLIT) EACH(s, 3) {")
    assert [name for name, text in compiler.sources().items() if bare.search(text)] == []


def test_a_cached_kernel_is_not_compiled_again(monkeypatch):
    code = compiler.build(SMALL, 80)
    monkeypatch.setattr(compiler, "_compile", lambda *arguments: b"fresh")
    assert compiler.build(SMALL, 80) == code
    assert compiler.build(SMALL, 75) == b"fresh"
    assert compiler.build(SMALL._replace(macros=(("ELEMENT", "double"),)), 80) == b"fresh"
    edited = compiler.sources() | {"common.cuh": b"// another release"}
    monkeypatch.setattr(compiler, "sources", lambda: edited)
    assert compiler.build(SMALL, 80) == b"fresh"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"?"]
)
def test_a_damaged_file_is_replaced(cache, damage):
    code = compiler.build(SMALL, 80)
    (file,) = cache.iterdir()
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    assert compiler.build(SMALL, 80) == code
    assert file.read_bytes() == whole


def test_concurrent_writers_leave_one_whole_file(cache, monkeypatch):
    code = bytes(range(256)) * 4096
    monkeypatch.setattr(compiler, "_compile", lambda *arguments: code)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(compiler.build, [SMALL] * 32, [80] * 32)) == {code}
    (file,) = cache.iterdir()
    assert file.read_bytes().endswith(code)


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cache.write_text("a file where the folder should be")
    assert compiler.build(SMALL, 80).startswith(b"\x7fELF")


def test_a_failed_compile_gives_the_log():
    with pytest.raises(fc.DeviceError, match=r'(?s)hermitian\.cu.*"ELEMENT" is undefined'):
        compiler.build(SMALL._replace(macros=()), 80)
