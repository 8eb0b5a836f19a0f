"""Hard cases and limits that need gigabytes or a clock: `make test-heavy`."""

import sys

import numpy as np
import oracle
import pytest
from targets import On, assert_close, assert_same, in_order, integers, ones, run_python

import fastconv as fc

pytestmark = pytest.mark.heavy
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
real_devices = pytest.mark.parametrize("device", fc.devices())
both_orders = pytest.mark.parametrize("last", [False, True], ids=["nchw", "nhwc"])

SETUP = """
        import os, resource, signal, threading, time, numpy as np, fastconv as fc
        def status(field):
            line = next(line for line in open("/proc/self/status") if line.startswith(field))
            return int(line.split()[1]) / 1024
        def images(n, c, h, w, last):
            if last:
                return np.ones((n, h, w, c), "f").transpose(0, 3, 1, 2)
            return np.ones((n, c, h, w), "f")
        fc.conv2d(images(2, 16, 32, 32, True), images(16, 16, 3, 3, True))
"""


@real_devices
@both_orders
def test_a_large_dilated_image(device, last):
    y = On(device).conv2d(in_order(ones(1, 64, 1167, 1167), last), ones(1, 64, 5, 5), dilation=2)
    assert_close(y, np.full((1, 1, 1159, 1159), 1600.0))


@linux_only
@both_orders
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((1, 64, 1167, 1167), (1, 64, 5, 5), "dilation=2"),
        ((1, 32, 1200, 1200), (32, 32, 3, 3), "padding=1"),
        ((1, 32, 1200, 1200), (32, 32, 3, 3), "padding=1, padding_mode='reflect'"),
        ((1, 32, 3, 500_000), (32, 32, 3, 3), "padding=1"),
        ((1, 32, 500_000, 3), (32, 1, 3, 3), "padding=1, groups=32"),
        ((1, 32, 3, 500_000), (32, 1, 3, 3), "padding=1, groups=32, stride=2"),
        ((1, 3, 3000, 3000), (16, 3, 7, 7), "padding=3, stride=2"),
        ((40_000, 32, 6, 6), (32, 32, 3, 3), "padding=1, stride=2"),
        ((1, 32, 1200, 1200), (16, 32, 1, 1), ""),
    ],
    ids=str,
)
def test_scratch_stays_under_64_mb(x, w, options, last):
    code = f"""
        x, w, before = images(*{x}, {last}), images(*{w}, {last}), status("VmRSS")
        y = fc.conv2d(x, w, {options})
        forward = status("VmHWM") - before - y.nbytes / 2**20
        gradients = fc.conv2d_backward(y, x, w, {options})
        print(forward, status("VmHWM") - before - (x.nbytes + y.nbytes) / 2**20)
    """
    assert max(map(float, run_python(SETUP + code).split())) < 64


@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((1, 16, 130, 130, 130), (16, 16, 3, 3, 3)),
        ((1, 8, 100, 100, 100), (8, 8, 11, 11, 11)),
        ((1, 16, 2_000_000), (16, 16, 2001)),
    ],
    ids=str,
)
def test_scratch_stays_under_64_mb_in_other_ranks(x, w):
    code = f"""
        x, w = np.ones({x}, "f"), np.ones({w}, "f")
        before = status("VmRSS")
        y = fc.conv{len(x) - 2}d(x, w)
        gradients = fc.conv{len(x) - 2}d_backward(y, x, w)
        print(status("VmHWM") - before - (x.nbytes + y.nbytes) / 2**20)
        print(abs(gradients.weight / (y.max() * y[0, 0].size) - 1).max())
    """
    megabytes, error = map(float, run_python(SETUP + code).split())
    assert megabytes < 64
    assert error < 1e-4


def test_a_view_whose_rows_are_a_gigabyte_apart():
    x = np.zeros((6, 2**28), np.float32)[None, None, :, :9]  # untouched pages take no memory
    x[...] = integers(6, 9)
    w = integers(2, 1, 3, 3)
    assert x.strides[2] == 2**30
    assert_close(fc.conv2d(x, w), oracle.conv2d(x, w))
    assert_same(fc.matmul(x, x.swapaxes(2, 3)), oracle.matmul(x, x.swapaxes(2, 3)))
    assert_same(fc.activate(x, "relu", out=x), np.maximum(integers(6, 9), 0)[None, None])


@real_devices
@both_orders
def test_an_input_of_over_2_to_the_31_elements(device, last):
    shape = (1, 5800, 5800, 64) if last else (1, 64, 5800, 5800)
    x = np.zeros(shape, np.float32).transpose((0, 3, 1, 2) if last else (0, 1, 2, 3))
    x[..., -8:, -8:] = corner = integers(1, 64, 8, 8)
    assert x.size > 2**31
    x, on = fc.asarray(x, device=device), On(device)
    if device.startswith("cuda"):  # whose layers have 32-bit offsets
        with pytest.raises(ValueError, match="split the batch"):
            on.conv2d(x, integers(1, 64, 1, 1))
        return
    for w, options in (
        (integers(2, 64, 3, 3), {"stride": 4}),
        (integers(1, 64, 1, 1), {}),
        (integers(64, 1, 3, 3), {"stride": 8, "groups": 64}),
    ):
        y, expected = on.conv2d(x, w, **options), oracle.conv2d(corner, w, **options)
        size = expected.shape[-1]
        assert_close(y[..., -size:, -size:], expected)
        assert not y[..., : -size - 1, :].any()
        dw = on.conv2d_backward(y, x, w, **options, needs="weight").weight
        assert_close(dw, oracle.conv2d_backward(expected, corner, w, **options)[1])
    assert_close(on.global_avg_pool2d(x), corner.sum((2, 3)) / 5800**2)
    assert_same(on.max_pool2d(x, 8)[..., -1:, -1:], oracle.max_pool2d(corner, 8))


@both_orders
def test_a_result_of_over_2_to_the_31_elements(last):
    x, w = in_order(ones(1, 2, 5800, 5800), last), integers(64, 2, 1, 1)
    x[..., -1, -1] = 3
    y = fc.conv2d(x, w)
    assert y.size > 2**31
    fc.add(y, 1, out=y)
    assert_same((y[0, :, 0, 0], y[0, :, -1, -1]), [k * w.sum((1, 2, 3)) + 1 for k in (1, 3)])


def test_an_idle_pool_uses_no_cpu():
    code = """
        fc.conv2d(images(4, 32, 64, 64, True), images(32, 32, 3, 3, True))
        start = time.process_time()
        time.sleep(1)
        print(time.process_time() - start)
    """
    assert float(run_python(SETUP + code, FASTCONV_THREADS="4", OPENBLAS_NUM_THREADS="1")) < 0.02


@linux_only
def test_memory_is_bounded_over_3000_shapes():
    code = """
        for i in range(3000):
            if i == 1000:
                before = status("VmRSS")
            x, w = images(1, 8, 8 + i * 7 % 55, 8 + i * 3 % 56, i % 2), images(8, 8, 3, 3, False)
            y = fc.conv2d(x, w)
            fc.conv2d_backward(fc.batch_norm_train(y).output, x, w)
        print(status("VmRSS") - before)
    """
    assert float(run_python(SETUP + code)) < 20


@pytest.mark.parametrize(
    "call",
    [
        "fc.conv2d(images(1, 256, 256, 256, True), images(256, 256, 15, 15, True))",
        "fc.conv2d(images(1, 1, 4000, 4000, False), images(1, 1, 301, 301, False))",
        "fc.conv2d(images(1, 4096, 96, 96, True), images(1024, 4096, 3, 3, True), padding=200)",
        "fc.conv2d_backward(*[images(1, 256, 256, 256, False)] * 2, "
        "images(256, 256, 15, 15, False), padding=7, needs='weight')",
        "fc.conv3d(np.ones((1, 128, 40, 40, 40), 'f'), np.ones((128, 128, 9, 9, 9), 'f'), "
        "algorithm='direct')",
        "fc.matmul(*[np.broadcast_to(np.ones((8192, 8192), 'f'), (2, 8192, 8192))] * 2)",
        "fc.max_pool2d(images(1, 4, 3000, 3000, False), 1000, stride=1)",
    ],
)
def test_ctrl_c_interrupts_within_half_a_second(call):
    code = f"""
        def interrupt():
            global sent
            sent = time.perf_counter()
            os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1.5, interrupt).start()
        try:
            while True:
                {call}
        except KeyboardInterrupt:
            delay = time.perf_counter() - sent
        y = fc.conv2d(images(2, 16, 32, 32, True), images(16, 16, 3, 3, True), algorithm="direct")
        print(delay, y.min(), y.max())
    """
    delay, *extremes = map(float, run_python(SETUP + code).split())
    assert delay < 0.5
    assert extremes == [144, 144]


@linux_only
@pytest.mark.parametrize(
    "call",
    [
        "fc.conv2d(x, w, padding=10**9)",
        "fc.conv2d(x, w, padding=10**4)",
        "fc.conv2d(x, w, padding=(10**8, 0), padding_mode='replicate')",
        "fc.conv2d(np.broadcast_to(x, (10**7, 2, 8, 8)), w)",
        "fc.conv_transpose2d(x, w, stride=3000)",
        "fc.upsample_nearest2d(x, 3000)",
        "fc.max_pool2d(x, 20000, stride=1, padding=19999)",
        "fc.matmul(np.ones((30000, 1), 'f'), np.ones((1, 30000), 'f'))",
        "fc.concatenate([np.broadcast_to(x, (10**6, 2, 8, 8))] * 9)",
    ],
)
def test_refusals_under_a_memory_cap_are_quick(call):
    code = f"""
        x, w = images(1, 2, 8, 8, False), images(2, 2, 3, 3, False)
        resource.setrlimit(resource.RLIMIT_AS, (int(status("VmSize") + 500) << 20, -1))
        start = time.perf_counter()
        try:
            {call}
        except (MemoryError, ValueError):
            print(time.perf_counter() - start, fc.conv2d(x, w, algorithm="direct").max())
    """
    delay, afterwards = map(float, run_python(SETUP + code).split())
    assert delay < 0.5
    assert afterwards == 18


@linux_only
@both_orders
@pytest.mark.parametrize(("mode", "size"), [("zeros", 10**9), ("replicate", 4096)])
@pytest.mark.parametrize("groups", [1, 2])
def test_huge_steps_over_huge_padding_are_quick_and_small(last, mode, size, groups):
    code = f"""
        x, w = images(1, 2, 3, 3, {last}), images(2, 2 // {groups}, 3, 3, False)
        resource.setrlimit(resource.RLIMIT_AS, (int(status("VmSize") + 500) << 20, -1))
        start = time.perf_counter()
        for step in ("stride", "dilation"):
            options = dict(padding={size}, padding_mode={mode!r}, groups={groups})
            options[step] = {size}
            y = fc.conv2d(x, w, **options)
            dx, dw, _ = fc.conv2d_backward(np.ones_like(y), x, w, **options)
            assert y.sum() == dx.sum() == dw.sum() > 0
        print(time.perf_counter() - start)
    """
    assert float(run_python(SETUP + code, timeout=60)) < 5
