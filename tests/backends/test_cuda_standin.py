"""The CUDA back end and its kernels' source, run on the CPU by tests/support/cuda_standin."""

import shutil
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import large_means
import numpy as np
import numpy_cases
import oracle
import oracle_cases
import pytest
import scipy.signal
from narrowing import narrowing, rounded
from signals import check_random_filters, run_on
from targets import On, assert_close, assert_same, in_order, integers, normal, ones

import fastconv as fc
from fastconv import nn
from fastconv.cuda import compiler, cufft, driver, uploads
from fastconv.cuda.planning import conv
from fastconv.selftest.case import TOLERANCES, relative_error, worst_error
from fastconv.selftest.table import CASES
from fastconv.specs.loss import Softmax

pytest.importorskip("cuda.bindings", reason="needs `pip install '.[cuda]'`")
if shutil.which("clang++") is None:
    pytest.skip("needs clang++", allow_module_level=True)

import cuda_standin


@pytest.fixture
def hopper():
    with cuda_standin.card(90) as device:
        yield device


@pytest.mark.parametrize(
    ("arch", "precision", "last", "x", "w", "options"),
    [
        (90, "float32", True, (2, 32, 9, 7), (72, 32, 3, 3), {"stride": 2, "padding": 1}),
        (90, "bf16", True, (2, 3, 9, 11), (32, 3, 5, 5), {"stride": 2, "padding": 2}),
        (90, "tf32", True, (3, 16, 9, 14), (24, 16, 3, 3), {"padding": 2, "dilation": (1, 2)}),
        (90, "float32", True, (2, 128, 5, 9), (96, 64, 1, 3), {"groups": 2, "padding": (0, 1)}),
        (90, "float32", True, (3, 16, 6, 7), (16, 16, 1, 3), {"padding": 1}),
        (90, "bf16", True, (5, 16, 11, 8), (96, 16, 1, 1), {"stride": 2}),
        (90, "tf32", True, (2, 64, 7, 9), (64, 8, 3, 3), {"stride": (2, 1), "groups": 8}),
        (80, "float32", False, (2, 5, 9, 8), (7, 5, 2, 3), {"stride": (3, 2), "dilation": 2}),
        (75, "float32", True, (3, 24, 7, 7), (40, 12, 1, 1), {"groups": 2}),
        (90, "float32", True, (2, 40, 9, 11), (40, 1, 3, 3), {"stride": 2, "groups": 40}),
        (90, "float32", False, (2, 39, 6, 7), (65, 3, 2, 3), {"dilation": 2, "groups": 13}),
        (90, "float32", True, (2, 16, 5, 4, 6), (16, 16, 3, 2, 3), {"stride": 2, "padding": 1}),
        (
            75,
            "float32",
            False,
            (2, 3, 5, 4, 6),
            (5, 3, 3, 2, 3),
            {"stride": (3, 1, 2), "padding": 2},
        ),
        (90, "float32", True, (2, 8, 5, 4, 7), (8, 1, 3, 2, 3), {"stride": (2, 1, 1), "groups": 8}),
    ],
)
def test_convolution_and_its_gradients(arch, precision, last, x, w, options):
    rank = len(w) - 2
    x, w, bias = in_order(normal(*x), last, rank), in_order(normal(*w), last, rank), normal(w[0])
    grad = in_order(normal(*oracle.conv2d(x, w, **options).shape), last, rank)
    fused = {"residual": grad, "activation": "relu", **options}
    expected = oracle.conv2d(x, w, bias, **fused), *oracle.conv2d_backward(grad, x, w, **options)
    with cuda_standin.card(arch) as device, fc.options(precision=precision):
        forward, backward = (getattr(On(device), f"conv{rank}d{end}") for end in ("", "_backward"))
        results = forward(x, w, bias, **fused), *backward(grad, x, w, **options)
    assert max(map(relative_error, results, expected)) <= TOLERANCES[precision] / 4


@pytest.mark.parametrize(
    ("arch", "precision", "x", "w", "options"),
    [
        (90, "bf16", (2, 64, 5, 7), (24, 64, 1, 3), {"padding": (0, 1)}),
        (80, "fp16", (2, 24, 6, 7), (16, 24, 2, 3), {"dilation": 2}),
    ],
)
def test_images_in_16_bits_are_rounded_once_and_keep_a_nan(arch, precision, x, w, options):
    x, w, bias = in_order(integers(*x), True), in_order(integers(*w, seed=1), True), normal(w[0])
    grad = in_order(integers(*oracle.conv2d(x, w, **options).shape, seed=2), True)
    x[1, 3, 2, 3] = np.nan
    fused = {"residual": grad, "activation": "relu", **options}
    y = fc.conv2d(x, w, bias, algorithm="direct", **fused)
    dx, dw, db = fc.conv2d_backward(grad, x, w, algorithm="direct", **options)
    with (
        cuda_standin.card(arch) as device,
        narrowing(device, precision),
        fc.options(precision=precision),
    ):
        result = On(device).conv2d(x, w, bias, **fused)
        gradients = On(device).conv2d_backward(grad, x, w, **options)
    assert relative_error(result, rounded(y, precision)) < 1e-4  # far less than a second rounding
    assert_same(gradients, (rounded(dx, precision), dw, db))


def test_a_graph_gates_and_sums_an_image_in_16_bits(hopper):
    def gated(x):
        y = fc.max_pool2d(x, 1)
        return fc.max_pool2d(y * y.sum(axis=(2, 3), keepdims=True)[:, :1], 1)

    x = in_order(integers(2, 8, 2, 3), True)
    with fc.options(precision="bf16"), fc.profile() as report:
        y = fc.compile(gated)(fc.asarray(x, device=hopper))
    assert {"sum, bf16 storage", "multiply, bf16 storage"} < {row.kernel for row in report.rows}
    assert_same(y, gated(x))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_folded_input_gradient_takes_a_few_signals_at_a_time(hopper, monkeypatch, stride):
    monkeypatch.setattr(conv, "FOLD_BYTES", 4000)
    x, w, bias = normal(5, 32, 21), normal(32, 2, 9), normal(2)
    with fc.profile() as profile:
        y = On(hopper).conv_transpose1d(x, w, bias, stride=stride, padding=3)
    assert "folded" in str(profile)
    assert_close(y, oracle.conv_transpose1d(x, w, bias, stride=stride, padding=3))


def test_splitting_keeps_low_bits_and_infinities(hopper):
    x = np.full((40, 8), 1 + 2**-12, np.float32)
    x[3, 0], x[5, 0] = -np.inf, np.finfo(np.float32).max
    identity = np.eye(8, dtype=np.float32)
    with np.errstate(invalid="ignore"):
        assert_same(On(hopper).matmul(x, identity), (x[:, :, None] * identity).sum(1))


@pytest.mark.parametrize(("group", "options"), [(1, {"dilation": 2}), (4, {"stride": 2})])
def test_small_groups_keep_an_infinity_to_its_own_taps(hopper, group, options):
    options = {"groups": 8 // group, **options}
    x, w = in_order(integers(2, 8, 7, 9), True), ones(8, group, 3, 3)
    x[0, 1, -1, -1], x[1, 6, -1, 2] = np.inf, np.nan
    grad = 1 + np.abs(integers(*oracle.conv2d(x, w, **options).shape, seed=1))
    expected = fc.conv2d_backward(grad, x, w, algorithm="direct", **options)[1]
    assert 0 < np.isinf(expected).sum() < np.isfinite(expected).sum()
    dw = On(hopper).conv2d_backward(grad, x, w, needs=["weight"], **options)[1]
    np.testing.assert_array_equal(dw, expected)


def test_patches_keep_an_infinity_to_its_own_taps(hopper):
    """There are more tiles than warps, and the last ones overhang the images."""
    x, w = in_order(integers(6, 16, 19, 19), True), 1 + np.abs(integers(16, 8, 2, 3, seed=1))
    x[0, 1, -1, -1], x[4, 9, -1, 2] = np.inf, np.nan
    grad = in_order(1 + np.abs(integers(6, 16, 18, 17, seed=2)), True)
    with fc.options(algorithm="direct"):
        expected = fc.conv2d(x, w, groups=2), fc.conv2d_backward(grad, x, w, groups=2)
    with fc.profile() as profile:
        assert_same(On(hopper).conv2d(x, w, groups=2), expected[0])
        assert_same(On(hopper).conv2d_backward(grad, x, w, groups=2), expected[1])
    assert sum(row.calls for row in profile.rows if "patches" in row.kernel) == 3


def test_a_replayed_training_step_follows_the_cpu(hopper):
    def train(device):
        nn.seed(0)
        body = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8))
        layers = nn.MaxPool2d(2), nn.Residual(body), nn.ReLU(), nn.GlobalAvgPool2d()
        model = nn.Sequential(*layers, nn.Linear(8, 8)).to(device)
        sgd = fc.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        @fc.capture
        def step(x, labels):
            sgd.zero_grad()
            loss, grad = fc.cross_entropy(model(x), labels)
            model.backward(grad)
            sgd.step()
            return loss

        batch = in_order(normal(4, 8, 8, 6), True), np.arange(4)
        return [float(step(*map(On(device).put, batch))) for _ in range(4)]

    assert train(hopper) == pytest.approx(train("cpu"), rel=1e-5)


@pytest.mark.parametrize("last", [False, True])
def test_channel_sums_shared_among_blocks(hopper, last):
    x = in_order(normal(9, 1 + 3 * last, 40, 30) + 1000, last)
    assert_close(On(hopper).batch_norm_train(x)[1:], oracle.batch_norm_train(x)[1:])


@pytest.mark.parametrize(("shape", "taps"), [((90, 70), (19, 3)), ((3, 50), (5, 7))])
def test_filters(hopper, shape, taps):
    x, kernel = normal(*shape), normal(*taps)
    y = fc.signal.convolve2d(*map(On(hopper).put, (x, kernel)), "same", "symm")
    assert_close(y, scipy.signal.convolve2d(x.astype(float), kernel, "same", "symm"))


@pytest.mark.parametrize(("shape", "taps"), [((70, 130), (5, 6)), ((1, 300), (1, 40))])
@pytest.mark.parametrize("spoiler", [1, 1e25, np.inf, np.nan])
def test_a_transformed_filter_is_as_good_as_a_direct_sum(hopper, shape, taps, spoiler):
    x, kernel = normal(*shape), normal(*taps, seed=1)
    x[0, 3], x[:, 70:120] = spoiler, 0
    with fc.profile() as profile:
        y = run_on(hopper, fc.signal.convolve2d, x, kernel, "same", "symm", method="fft")
    assert "checked fft" in str(profile)
    exact = scipy.signal.convolve2d(x.astype(float), kernel, "same", "symm")
    terms = scipy.signal.convolve2d(abs(x).astype(float), abs(kernel), "same", "symm")
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(y[~finite], exact[~finite])
    assert (abs(y[finite] - exact[finite]) <= 2e-5 * terms[finite]).all()


@pytest.mark.heavy
def test_random_filters(hopper):
    check_random_filters(hopper, 60, longest=(200, 70, 24, 7))


def test_trusted_estimates_are_not_summed_again(hopper):
    """Only a transform rounds each of these results correctly."""
    x, kernel = normal(2, 1, 400), normal(1, 1, 300, seed=1)
    y = run_on(hopper, fc.signal.fftconvolve, x, kernel)
    exact = scipy.signal.fftconvolve(x.astype(float), kernel.astype(float))
    np.testing.assert_allclose(y, exact, rtol=1e-7)


def test_filters_are_direct_without_cufft(hopper, monkeypatch):
    monkeypatch.setattr(cufft, "is_installed", lambda: False)
    with fc.profile() as profile:
        run_on(hopper, fc.signal.convolve2d, ones(9, 9), ones(3, 3), method="fft")
    assert "direct filter" in str(profile)


def test_the_single_pass_fft(hopper):
    x = normal(3, 16, 128)
    spectrum = fc.fft.rfft2(On(hopper).put(x)).numpy()
    np.testing.assert_allclose(spectrum, np.fft.rfft2(x.astype(float)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("pools", [True, False], ids=["stream-ordered", "plain"])
def test_the_pool_reuses_blocks_and_gives_them_up_when_memory_runs_out(pools):
    with cuda_standin.card(90, pools=pools) as device:
        backend = fc.runtime.devices.backend_for(device)
        first = backend.allocate(1 << 20).address
        assert backend.allocate(1 << 20).address == first
        with pytest.raises(MemoryError, match="cannot allocate 1,073,741,824 bytes"):
            backend.allocate(cuda_standin.TOTAL_BYTES)
        assert first not in backend._card.cu.card.blocks
        assert_same(On(device).add(ones(3), ones(3)), 2 * ones(3))


def test_a_source_may_change_once_its_upload_is_queued(hopper):
    ring = uploads.SEGMENTS * uploads.SEGMENT_BYTES // 4
    sources = [np.arange(size, dtype=np.float32) + size for size in (3, ring + 77, 1000, ring // 3)]
    copies = [source.copy() for source in sources]
    arrays = [fc.asarray(source, device=hopper) for source in sources]
    for source in sources:
        source[:] = 0
    for array, expected in zip(arrays, copies, strict=True):
        np.testing.assert_array_equal(array.numpy(), expected)


@pytest.mark.parametrize(
    ("version", "reason"),
    [(11080, "CUDA 11.8, but fastconv needs CUDA 12"), (12040, "cuda-bindings is for CUDA 13")],
)
def test_info_says_why_a_card_is_not_listed(version, reason, monkeypatch, capsys):
    bindings = cuda_standin.Bindings(cuda_standin.Card(90, version=version))
    bindings.CUDA_VERSION = 13000
    monkeypatch.setattr(driver, "bindings", lambda: bindings)
    monkeypatch.setattr(driver, "_started", False)
    monkeypatch.setattr(fc.runtime.devices, "_open", {})
    assert "cuda:0" not in fc.devices()
    fc.show_config()
    assert reason in capsys.readouterr().out.partition("\ncuda\n")[2]


def test_planning_does_not_wait_for_the_compiler_and_a_launch_gives_its_error(hopper):
    planned = threading.Event()

    def fail(program, arch):
        assert planned.wait(60)
        raise fc.DeviceError(f"could not compile {program.source}")

    backend, x = fc.runtime.devices.backend_for(hopper), On(hopper).put(ones(2, 3))
    with mock.patch.object(compiler, "build", fail):
        backend.plan(Softmax(outer=2, length=3, inner=1, dtype=x.dtype))
        planned.set()
        with pytest.raises(fc.DeviceError, match=r"could not compile \w+\.cu"):
            fc.softmax(x)
    assert_close(fc.softmax(x), ones(2, 3) / 3)


def test_a_tensor_is_exported_with_its_own_gpu_current(hopper, monkeypatch):
    """PyTorch refuses otherwise."""
    array, current = On(hopper).put(ones(3)), []

    class Tensor:
        device = "its own"
        resolve_conj = resolve_neg = lambda self: self

        def __dlpack_device__(self):
            return array.__dlpack_device__()

        def __dlpack__(self, **options):
            if current != [self.device]:
                raise BufferError("not on the current device")
            return array.__dlpack__(**options)

    @contextmanager
    def device(name):
        current.append(name)
        yield
        current.pop()

    torch = SimpleNamespace(Tensor=Tensor, cuda=SimpleNamespace(device=device))
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert fc.from_dlpack(Tensor()).numpy().tolist() == [1, 1, 1]
    assert not current


@pytest.mark.heavy
@pytest.mark.parametrize("case", [case for case in CASES if not case.large], ids=lambda c: c.name)
def test_the_case_table(hopper, case):
    assert worst_error(case.evaluate(hopper), oracle_cases.expected(case)) <= TOLERANCES["float32"]


def test_means_do_not_overflow(hopper):
    large_means.check(hopper, last=True)


def test_elementwise_rows_and_fusion(hopper):
    numpy_cases.check_rows(hopper, np.dtype(np.float32))
    numpy_cases.check_fusion(hopper)


def test_reductions_and_picking(hopper):
    float32 = np.dtype(np.float32)
    numpy_cases.check_reductions(hopper, float32, ("mean",), numpy_cases.REDUCED_SHAPES)
    numpy_cases.check_reductions(hopper, float32, ("argmax",), numpy_cases.REDUCED_SHAPES[:2])
    numpy_cases.check_take(hopper, float32)


@pytest.mark.heavy
def test_elementwise_work_in_other_types(hopper):
    for dtype in map(np.dtype, ("bool", "int8", "uint64", "float16", "float64")):
        numpy_cases.check_rows(hopper, dtype)
        numpy_cases.check_reductions(hopper, dtype, ("sum", "min"), numpy_cases.REDUCED_SHAPES[:2])
    numpy_cases.check_casts(hopper, np.dtype(np.float32), map(np.dtype, ("bool", "int8", "uint64")))
    numpy_cases.check_reductions(hopper, np.dtype("f"), ("argmax",), numpy_cases.REDUCED_SHAPES)
    numpy_cases.check_float16(hopper, np.dtype(np.float64))
    numpy_cases.check_take(hopper, np.dtype(np.int16))


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("group_norm_vjp", (1, 8, 17, 19, 21)),
        ("layer_norm_vjp", (3, 37, 48)),
        ("interpolate_vjp", (1, 12, 3, 4, 5)),
        ("cross_entropy", (3, 60, 4)),
    ],
)
def test_layers_of_any_rank(hopper, op, shape):
    *_, case = (c for c in CASES if c.op == op and next(iter(c.inputs.values())).shape == shape)
    assert worst_error(case.evaluate(hopper), oracle_cases.expected(case)) <= TOLERANCES["float32"]
