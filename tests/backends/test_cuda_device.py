"""What only CUDA does: its errors, its pool, and sharing memory with other libraries."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import oracle_cases
import pytest
from narrowing import narrowing, rounded
from targets import (
    On,
    assert_close,
    assert_same,
    channels_last,
    in_order,
    integers,
    normal,
    ones,
    run_python,
)

import fastconv as fc
from fastconv.cuda import driver
from fastconv.runtime.devices import backend_for
from fastconv.runtime.dispatch import clear_plans
from fastconv.selftest.case import TOLERANCES, worst_error
from fastconv.selftest.table import CASES

HAS_CARD = "cuda:0" in fc.devices()
needs_card = pytest.mark.skipif(not HAS_CARD, reason="needs an NVIDIA card")

REPORT_ERROR = """
    try:
        fc.asarray([1.0], device="cuda")
    except fc.DeviceError as error:
        print(fc.devices(), error)
"""


def on_card(array):
    return fc.asarray(array, device="cuda")


def free_bytes():
    fc.synchronize()
    card = backend_for("cuda")._card
    with card:
        return driver.check(card.cu.cuMemGetInfo())[0]


@pytest.fixture(params=["its own", "mma.sync"])
def engine(request, monkeypatch):
    """Hopper also runs the kernels that are planned for other cards."""
    card = backend_for("cuda")._card
    if card.arch < 80 or (request.param == "mma.sync" and card.arch != 90):
        pytest.skip("needs a card with another engine")
    if request.param == "mma.sync":
        monkeypatch.setattr(card, "target", card.target._replace(arch=89))
    clear_plans()
    yield
    clear_plans()


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


def test_missing_bindings_are_named():
    printed = run_python(
        "\n    import sys, fastconv as fc; sys.modules['cuda'] = None" + REPORT_ERROR
    )
    assert "cuda:0" not in printed
    assert "pip install 'cuda-bindings==13.*'" in printed


def test_a_missing_driver_or_card_is_named():
    pytest.importorskip("cuda.bindings")
    printed = run_python("\n    import fastconv as fc" + REPORT_ERROR, CUDA_VISIBLE_DEVICES="")
    assert "cuda:0" not in printed
    assert "found no card" in printed or (not HAS_CARD and "no NVIDIA driver" in printed)


@needs_card
def test_a_card_that_is_not_there_is_named():
    with pytest.raises(fc.DeviceError, match="there is no cuda:63"):
        fc.asarray([1.0], device="cuda:63")


@needs_card
def test_use_after_fork_is_named_and_the_parent_goes_on():
    printed = run_python("""
        import os, numpy as np, fastconv as fc
        x = fc.asarray(np.float32([2]), device="cuda")
        if os.fork() == 0:
            for use in (lambda: x + x, x.numpy):
                try:
                    use()
                except fc.DeviceError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
        print((x + x).numpy())
    """)
    assert printed.count("after fork") == 2
    assert printed.endswith("[4.]")


@needs_card
def test_work_goes_on_after_running_out_of_memory():
    total = backend_for("cuda")._card.total_bytes
    column, row = on_card(ones(total // 2**22, 1)), on_card(ones(1, 2**20))
    with pytest.raises(MemoryError, match=r"cannot allocate [\d,]+ bytes on cuda:0"):
        column + row
    assert (row + row).numpy().sum() == 2**21


@needs_card
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the card to itself")
def test_idle_memory_is_bounded():
    row = on_card(ones(1, 2**20))
    before = free_bytes()
    for rows in range(200, 1200, 2):
        on_card(ones(rows, 1)) + row
    assert before - free_bytes() <= backend_for("cuda")._card.total_bytes // 4 + 2**28


@needs_card
def test_pointwise_work_passes_two_to_the_31_elements():
    if free_bytes() < 2**34:
        pytest.skip("needs 16 GiB of free GPU memory")
    column, row = np.arange(2**15 + 1, dtype=np.float32)[:, None], integers(1, 2**16 + 1)
    total = on_card(column) + on_card(row)
    np.testing.assert_array_equal(total[-2:].numpy(), column[-2:] + row)


@needs_card
def test_split_products_keep_float32_accuracy_and_infinities():
    x, w = channels_last(np.abs(normal(2, 512, 7, 7))), np.abs(normal(128, 512, 3, 3))
    y = fc.conv2d(on_card(x), on_card(w)).numpy()
    np.testing.assert_allclose(y, oracle.conv2d(x, w), rtol=2e-6)  # no drift toward zero
    x[0, 5, 0, 0], x[1, 5, 0, 0] = -np.inf, np.finfo(np.float32).max
    y = fc.conv2d(on_card(x), on_card(w / 16)).numpy()
    assert np.isneginf(y[0, :, 0, 0]).all()
    assert np.isfinite(y).sum() == y.size - 128


@needs_card
@pytest.mark.parametrize("precision", ["float32", "tf32", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("channels", "filters", "groups"),
    [(16, 16, 1), (48, 8, 1), (64, 144, 1), (96, 64, 2), (96, 96, 12)],
)
def test_random_windows_are_exact_on_integers(channels, filters, groups, precision):
    """Hopper's TMA finds the pixels and the padding by itself, so only a card can tell."""
    rng, on = np.random.default_rng(channels), On("cuda")
    for _ in range(25):
        kernel, stride, dilation = rng.integers(1, [[6], [3], [4]], (3, 2))
        padding = rng.integers(0, 6, (2, 2))
        size = np.maximum(dilation * (kernel - 1) + 1 - padding.sum(1), rng.integers(1, 30, 2))
        x = channels_last(integers(rng.integers(1, 4), channels, *size))
        w = in_order(integers(filters, channels // groups, *kernel, seed=1), rng.random() < 0.5)
        window = {"stride": stride, "dilation": dilation, "padding": padding}
        options = {name: value.tolist() for name, value in window.items()} | {"groups": groups}
        with fc.options(algorithm="direct"):
            y = fc.conv2d(x, w, **options)
            grad = channels_last(integers(*y.shape, seed=2))
            gradients = fc.conv2d_backward(grad, x, w, **options)
        with fc.options(precision=precision):
            assert_same(on.conv2d(x, w, **options), y)
            assert_same(on.conv2d_backward(grad, x, w, **options), gradients)


@needs_card
@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((31, 3, 75, 90), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((3, 3, 21, 35), (32, 3, 3, 3), {"stride": 2}),
        ((3, 2, 9, 40), (70, 2, 2, 5), {"padding": 4}),
        ((3, 4, 18, 9), (24, 4, 5, 2), {"stride": (1, 2)}),
        ((90, 16, 30, 33), (16, 16, 3, 3), {"padding": 1}),
        ((3, 16, 19, 37), (32, 16, 3, 4), {"stride": (2, 1), "padding": 1}),
        ((9, 96, 13, 18), (96, 8, 3, 3), {"groups": 12, "padding": (3, 0)}),
        ((3, 24, 15, 35), (18, 8, 5, 5), {"groups": 3, "stride": 2}),
    ],
)
def test_patches_are_exact_on_integers(engine, x, w, options, precision):
    x, w, bias = channels_last(integers(*x)), integers(*w, seed=1), integers(w[0])
    with fc.options(algorithm="direct"):
        grad = channels_last(integers(*fc.conv2d(x, w, **options).shape, seed=2))
        y = fc.conv2d(x, w, bias, residual=grad, activation="relu", **options)
        gradients = fc.conv2d_backward(grad, x, w, **options)
    with fc.options(precision=precision), fc.profile() as profile:
        assert_same(On("cuda").conv2d(x, w, bias, residual=grad, activation="relu", **options), y)
        assert "patches" in str(profile)
        assert_same(On("cuda").conv2d_backward(grad, x, w, **options), gradients)


@needs_card
@pytest.mark.parametrize(("group", "precision"), [(1, "float32"), (8, "float32"), (8, "tf32")])
def test_an_infinity_stays_in_its_group_and_its_taps(group, precision):
    x, w = channels_last(integers(2, 32, 7, 9)), ones(32, group, 3, 3)
    grad, options = channels_last(ones(2, 32, 5, 7)), {"groups": 32 // group}
    x[0, 9, -1, -1] = np.inf
    with fc.options(algorithm="direct"):
        expected = fc.conv2d(x, w, **options), fc.conv2d_backward(grad, x, w, **options)
    with fc.options(precision=precision):
        assert_same(On("cuda").conv2d(x, w, **options), expected[0])
        assert_same(On("cuda").conv2d_backward(grad, x, w, **options), expected[1])


@needs_card
@pytest.mark.parametrize("wide", [(), (0,), (3, 4)], ids=str)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((9, 256, 14, 15), (384, 256, 3, 3), {"padding": 1}),
        ((16, 64, 40, 41), (256, 64, 1, 1), {}),
        ((3, 96, 17, 18), (24, 96, 3, 3), {"stride": 2}),
        ((4, 16, 30, 31), (16, 16, 3, 3), {"padding": 1}),
        ((70, 32, 9, 2), (40, 32, 3, 3), {"padding": 1, "stride": (2, 1)}),
        ((5, 96, 21, 22), (96, 1, 3, 3), {"groups": 96}),
        ((5, 3, 21, 38), (32, 3, 3, 3), {"stride": 2}),
        ((2, 32, 9, 10, 11), (48, 32, 3, 3, 3), {"padding": 1}),
        ((2, 16, 9, 10, 11), (16, 16, 3, 2, 3), {"stride": 2, "padding": 1}),
        ((2, 24, 6, 9, 10), (24, 1, 3, 3, 3), {"groups": 24}),
    ],
)
def test_images_in_16_bits_are_exact_on_integers(engine, x, w, options, precision, wide):
    rank, card = len(w) - 2, On("cuda")
    forward, backward = f"conv{rank}d", f"conv{rank}d_backward"
    x, w = channels_last(integers(*x), rank), integers(*w, seed=1)
    with fc.options(algorithm="direct"):
        grad = channels_last(integers(*getattr(fc, forward)(x, w, **options).shape, seed=2), rank)
        y = getattr(fc, forward)(x, w, residual=grad, **options)
        dx, dw, db = getattr(fc, backward)(grad, x, w, **options)
    if 4 not in wide:
        y, dx = rounded(y, precision), dx if x.shape[1] % 8 else rounded(dx, precision)
    with fc.options(precision=precision), narrowing("cuda", precision, wide):
        assert_same(getattr(card, forward)(x, w, residual=grad, **options), y)
        assert_same(getattr(card, backward)(grad, x, w, **options), (dx, dw, db))


@needs_card
@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["mma.sync"], indirect=True)
@pytest.mark.parametrize("precision", ["float32", "tf32", "bf16"])
@pytest.mark.parametrize("share", range(8))
def test_the_case_table_on_the_engine_of_other_cards(engine, precision, share):
    for case in CASES[share::8]:
        with fc.options(precision=precision):
            error = worst_error(case.evaluate("cuda"), oracle_cases.expected(case))
        assert error <= TOLERANCES[precision], case.name


@needs_card
def test_the_widest_tile_is_exact_on_integers():
    x, w = channels_last(integers(24, 64, 30, 31)), integers(176, 64, 3, 3, seed=1)
    with fc.options(precision="tf32"), fc.profile() as profile:
        y = On("cuda").conv2d(x, w, padding=1)
    assert "192x192" in str(profile)
    assert_same(y, fc.conv2d(x, w, padding=1, algorithm="direct"))


@needs_card
@pytest.mark.parametrize("groups", [1, 64])
def test_gradients_repeat_bit_for_bit_from_any_thread(groups):
    arrays = channels_last(normal(16, 64, 28, 28)), channels_last(normal(16, 64, 28, 28, seed=1))
    grad, x, w = map(on_card, (*arrays, normal(64, 64 // groups, 3, 3)))

    def run(_):
        results = fc.conv2d_backward(grad, x, w, padding=1, groups=groups)
        return b"".join(result.numpy().tobytes() for result in results)

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(run, range(24)))) == 1


@needs_card
def test_misaligned_views_are_read_in_place():
    values, w = normal(1 + 2 * 6 * 6 * 32), normal(32, 32, 3, 3)

    def image(flat):
        return flat[1:].reshape(2, 6, 6, 32).transpose(0, 3, 1, 2)

    assert_close(fc.conv2d(image(on_card(values)), on_card(w)), oracle.conv2d(image(values), w))


@needs_card
@pytest.mark.parametrize("library", ["torch", "cupy", "jax.numpy"])
def test_dlpack_shares_memory_both_ways(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip(library)
    x, w = integers(2, 8, 6, 6), integers(8, 8, 3, 3)
    ours = on_card(x)
    theirs = module.from_dlpack(ours)
    assert fc.from_dlpack(theirs)._buffer.memory.address == ours._buffer.memory.address
    del ours
    result = module.from_dlpack(fc.conv2d(theirs, on_card(w)))
    np.testing.assert_array_equal((result + 1).tolist(), oracle.conv2d(x, w) + 1)


@needs_card
def test_a_tensor_may_be_filled_late_and_overwritten_at_once(torch):
    w = torch.ones(64, 64, 3, 3, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in (1, 2, 3):
            x = torch.zeros(32, 64, 64, 64, device="cuda")
            torch.cuda._sleep(50_000_000)
            y = fc.conv2d(x.fill_(value), w)
            x.fill_(-1)
            assert (torch.from_dlpack(y) == 576 * value).all()


@needs_card
def test_page_locked_memory_may_be_overwritten_once_uploaded(torch):
    source, busy = torch.ones(2**24).pin_memory().numpy(), on_card(ones(2**26))
    for _ in range(100):
        busy += busy
    uploaded = on_card(source)
    source[:] = 0
    assert uploaded.numpy().all()


@needs_card
def test_wrapped_memory_lives_until_queued_work_is_done(torch):
    fc.synchronize()
    before = torch.cuda.memory_allocated()
    x = fc.from_dlpack(torch.ones(2**26, device="cuda"))
    for _ in range(200):
        y = x + x
    del x
    gc.collect()
    torch.zeros(2**26, device="cuda")  # would take the same block if it had been given back
    assert (y.numpy() == 2).all()
    assert torch.cuda.memory_allocated() == before


@needs_card
def test_lent_memory_is_not_reused_under_the_borrower(torch):
    x = on_card(ones(2**20))
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            borrowed = torch.from_dlpack(x + x)
            torch.cuda._sleep(50_000_000)
            total = borrowed.sum()
            del borrowed
            x * 7
            assert total.item() == 2**21


@needs_card
def test_taking_lent_memory_back_waits_for_every_stream(torch):
    card, stream = backend_for("cuda")._card, torch.cuda.Stream()
    for _ in range(3):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
        assert not stream.query()
        with card:
            card.wait_for_every_stream()
        assert stream.query()


@needs_card
def test_another_thread_may_capture_a_graph_meanwhile(torch):
    def work():
        for size in range(2**18, 2**18 + 40):  # each is lent, and no later one fits its block
            array = on_card(ones(size))
            (array + array).__dlpack__(stream=-1)
        fc.release_memory()
        return fc.softmax(on_card(ones(2, 4))).numpy()

    graph, total = torch.cuda.CUDAGraph(), torch.zeros(3, device="cuda")
    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph):
        total += 1
        assert (pool.submit(work).result() == 0.25).all()
        total += 1
    graph.replay()
    assert total.tolist() == [2, 2, 2]


@needs_card
def test_kernels_compile_while_python_exits(tmp_path):
    script = """
        import atexit, numpy as np, fastconv as fc
        x = fc.asarray(np.float32([2]), device="cuda")
        x * x
        atexit.register(lambda: print(fc.softmax(x).numpy()))
    """
    assert run_python(script, FASTCONV_CACHE_DIR=str(tmp_path)) == "[1.]"
