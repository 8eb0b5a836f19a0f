"""`fastconv.ndimage` against SciPy, and on the inputs that have broken other libraries."""

import inspect
import pickle
import random

import nd_filters
import numpy as np
import pytest
import scipy.ndimage
from nd_filters import MODES, NAMES, check, on_device, pixels
from odd_arrays import FORMS, WRITABLE_FORMS
from signals import TOLERANCE
from targets import run_python

import fastconv as fc
from fastconv import ndimage
from fastconv.runtime.dispatch import clear_plans


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("name", NAMES)
def test_signatures_start_as_scipys_do(name):
    ours, theirs = (
        inspect.signature(getattr(m, name)).parameters for m in (ndimage, scipy.ndimage)
    )
    wanted = [(p.name, p.kind, p.default) for p in theirs.values() if p.name != "kwargs"]
    assert [(p.name, p.kind, p.default) for p in ours.values()][: len(wanted)] == wanted
    assert b"fastconv.ndimage._" not in pickle.dumps(getattr(ndimage, name))


def test_random_calls(target):
    types = "BHhfdbiq" if target == "cpu" else nd_filters.GPU_TYPES
    nd_filters.check_random_calls(target, random.Random(0), 60, types)
    nd_filters.check_random_calls(target, random.Random(1), 15, types, longest=90, widest=60)


@pytest.mark.parametrize("mode", MODES)
def test_arrays_of_many_tiles(device, rng, mode):
    photo, volume = pixels(rng, (70, 610, 3), "B"), pixels(rng, (20, 45, 70), "f")
    options = {"mode": mode, "cval": 3}
    check(device, "gaussian_filter", photo, cast="round", sigma=1.2, axes=(0, 1), **options)
    check(device, "uniform_filter", photo, size=(19, 33, 1), **options)
    check(device, "correlate", volume, weights=rng.random((3, 2, 4)), **options)
    check(device, "gaussian_gradient_magnitude", volume, sigma=1, **options)


@pytest.mark.parametrize("dtype", "BHhfd")
def test_short_windows_read_the_array_in_place(isa, rng, dtype):
    """The tall image has tiles that meet no fill, and the rows of the other are barely a vector."""
    tall, narrow = pixels(rng, (301, 150, 3), dtype), pixels(rng, (7, 17), dtype)[::-1]
    for radius, mode in zip((1, 2, 3, 4), ("constant", "wrap", "mirror", "nearest"), strict=True):
        options = {"mode": mode, "cval": 3, "axes": (0, 1), "cast": "round"}
        for x in (tall, narrow):
            check("cpu", "gaussian_filter", x, sigma=2, radius=radius, **options)
        check("cpu", "uniform_filter", narrow, size=2 * radius + 1, **options)


@pytest.mark.parametrize("dtype", "fiB")
def test_many_short_axes_are_filtered_apart(rng, dtype):
    x = pixels(rng, (4, 5, 1, 3, 6), dtype)
    with fc.profile() as profile:
        check("cpu", "laplace", x, mode="constant", cval=1)
    assert sum(row.calls for row in profile.rows) > 5
    check("cpu", "gaussian_laplace", x, sigma=0.8, cast="round")
    check("cpu", "sobel", x, axis=1)


@pytest.mark.parametrize("form", FORMS)
def test_complex_weights_with_odd_arrays(rng, form):
    weights = pixels(rng, (2, 3), "D")
    for x in (pixels(rng, (5, 7), "d"), pixels(rng, (5, 7), "D")):
        out = WRITABLE_FORMS.get(form, np.copy)(np.zeros(x.shape, "D"))
        ndimage.correlate(FORMS[form](x), FORMS[form](weights), out)
        np.testing.assert_allclose(out, scipy.ndimage.correlate(x, weights))
    np.testing.assert_allclose(ndimage.correlate(x, weights, x), out)


def test_complex_filters(rng):
    dice = random.Random(0)
    for name in NAMES:
        x, options = (
            pixels(rng, (6, 9), dice.choice("FD")),
            nd_filters.random_options(dice, name, 2),
        )
        if "weights" in options:
            options["weights"] = options["weights"] * (1 + 2j)
            check("cpu", name, x.real, x.dtype, **options)
        check("cpu", name, x, **options)


@pytest.mark.parametrize("form", FORMS)
def test_odd_inputs_and_outputs(rng, form):
    for dtype in "fdH":
        x = pixels(rng, (9, 40, 3), dtype)
        expected = ndimage.gaussian_filter(x, 1, axes=(0, 1))
        out = WRITABLE_FORMS.get(form, np.copy)(np.zeros_like(x))
        assert ndimage.gaussian_filter(FORMS[form](x), 1, axes=(0, 1), output=out) is out
        np.testing.assert_allclose(out, expected, atol=1e-4)


def test_a_square_gives_the_same_bits_one_axis_at_a_time(isa, rng):
    """SciPy's own tests ask this of a small image."""
    x = rng.random((3, 3))
    down = ndimage.gaussian_filter1d(x, 1, axis=0)
    np.testing.assert_array_equal(ndimage.gaussian_filter(x, 1), ndimage.gaussian_filter1d(down, 1))


def test_a_derivative_wraps_or_clips(device):
    def derivative(**options):
        x = np.uint8([90, 90, 10, 10])
        return on_device(device, "gaussian_filter", x, sigma=1, order=1, **options).tolist()

    assert derivative() == [248, 227, 227, 248]
    assert derivative(cast="round") == [0, 0, 0, 0]
    assert derivative(output="f") == pytest.approx([-8.64, -29.06, -29.06, -8.64], abs=0.01)


def test_even_kernels_and_origins(device):
    impulse, ramp = np.float32([0, 0, 1, 0, 0]), np.float32([1, 2, 3, 4, 5])
    assert on_device(device, "convolve", impulse, weights=[1, 2]).tolist() == [0, 1, 2, 0, 0]
    assert on_device(device, "correlate", impulse, weights=[1, 2]).tolist() == [0, 0, 2, 1, 0]
    shifted = on_device(device, "correlate", ramp, weights=np.ones(4), origin=-2)
    assert shifted.tolist() == [10, 14, 17, 18, 17]


@pytest.mark.parametrize("dtype", "fh")
def test_the_fill_applies_again_in_each_pass(device, rng, dtype):
    x = pixels(rng, (19, 21), dtype)
    for axis in (0, 1):
        check(device, "sobel", x, axis=axis, mode="constant", cval=5)
    check(device, "gaussian_filter", x, sigma=1, order=(1, 0), mode="constant", cval=5)


@pytest.mark.parametrize("dtype", "fBH")
def test_the_output_may_be_the_input(device, dtype):
    x, y = (fc.asarray(np.array([1, 2, 3, 4], dtype), device=device) for _ in range(2))
    assert ndimage.correlate(x, np.ones(3), output=x) is x
    assert fc.asarray(x, device="cpu").tolist() == [4, 6, 9, 11]
    ndimage.correlate(x[1:], [2], output=y[:0:-1])
    assert fc.asarray(y, device="cpu").tolist() == [1, 22, 18, 12]


@pytest.mark.parametrize("size", [3, 49])
def test_a_box_forgets_what_has_left_it(device, size):
    for outlier in (1e17, np.nan, np.inf):
        x = np.ones((120, 130), np.float64 if device == "cpu" else np.float32)
        x[0, 0] = outlier
        touched = on_device(device, "uniform_filter", x, size=size) != 1
        assert (
            touched.sum() == touched[: size // 2 + 1, : size // 2 + 1].sum() == (size // 2 + 1) ** 2
        )
    huge = np.full((20, 60), 3e38, np.float32)
    np.testing.assert_allclose(on_device(device, "uniform_filter", huge, size=size), huge, 1e-6)


@pytest.mark.parametrize("cast", ["truncate", "round"])
def test_a_flat_image_stays_flat(device, cast):
    for value in (np.uint16(60000), np.uint8(255), np.int16(-32768)):
        flat = np.full((20, 30), value)
        for name, options in (
            ("gaussian_filter", {"sigma": 2}),
            ("uniform_filter", {"size": 7}),
            ("correlate", {"weights": np.full((3, 3), 1 / 9, np.float32)}),
        ):
            assert (on_device(device, name, flat, cast=cast, **options) == value).all()


@pytest.fixture
def small_arrays_interpolate(monkeypatch):
    monkeypatch.setattr("fastconv.cpu.nd_filter._LEAST_INTERPOLATED", 0)
    clear_plans()
    yield
    clear_plans()


@pytest.mark.usefixtures("small_arrays_interpolate")
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options"),
    [
        ("gaussian_filter", (101, 403, 3), "f", {"sigma": (20, 15, 0), "mode": "wrap"}),
        ("gaussian_filter", (130, 600), "H", {"sigma": 30, "mode": "constant", "cval": 7}),
        ("gaussian_filter", (2, 3, 30_001), "d", {"sigma": (1, 1, 50), "mode": "nearest"}),
        ("gaussian_filter1d", (700, 5, 9), "B", {"sigma": 100, "axis": 0, "cast": "round"}),
        ("gaussian_gradient_magnitude", (90, 300), "f", {"sigma": 20, "mode": "mirror"}),
        ("gaussian_laplace", (40, 400), "f", {"sigma": 40}),
        ("gaussian_filter", (60, 800), "h", {"sigma": 50, "order": (1, 2)}),
    ],
)
def test_wide_gaussians(isa, rng, name, shape, dtype, options):
    x = pixels(rng, shape, dtype)
    with fc.profile() as profile:
        check("cpu", name, x, **options)
    assert "interpolated" in str(profile)


@pytest.mark.usefixtures("small_arrays_interpolate")
@pytest.mark.parametrize("sigma", [1, 12, 30])
def test_each_pixel_keeps_its_own_bound(device, rng, sigma):
    """A few stars on a dark sky, with a NaN and an Inf that must stay in their windows."""
    x = (rng.random((150, 400)) * 1e-3).astype(np.float32)
    x[20, 30], x[75, 130], x[140, 399], x[0, 300] = 1e9, 1e5, np.nan, np.inf
    got = on_device(device, "gaussian_filter", x, sigma=sigma)
    np.testing.assert_allclose(
        got, nd_filters.exact("gaussian_filter", x, sigma=sigma), TOLERANCE["f"]
    )


@pytest.mark.usefixtures("small_arrays_interpolate")
@pytest.mark.parametrize(("order", "dtype"), [(1, "f"), (2, "f"), (3, "f"), (1, "d"), (2, "d")])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_wide_derivative_keeps_every_tap_where_it_changes_sign(order, dtype, axis):
    """Each line holds one impulse, at its own place in a block, so each result is one tap."""
    x = np.eye(50, 1100, 500, dtype)
    x, options = x if axis else x.T.copy(), {"sigma": 60, "order": order, "axis": axis}
    with fc.profile() as profile:
        got = ndimage.gaussian_filter1d(x, **options)
    assert "interpolated" in str(profile)
    taps = nd_filters.exact("gaussian_filter1d", x, **options)
    np.testing.assert_allclose(got, taps, TOLERANCE[dtype], atol=1e-16 * abs(taps).max())
    if dtype == "f":  # The adjoint reads the taps backwards.
        (back,) = fc.vjp(lambda x: ndimage.gaussian_filter1d(x, mode="wrap", **options), x)[1](x)
        np.testing.assert_allclose(back * (-1) ** order, got, 2 * TOLERANCE[dtype])


@pytest.mark.parametrize("side", [5, 41])
def test_omit_leaves_nan_only_where_a_window_has_no_data(device, rng, side):
    x, weights = pixels(rng, (90, 100), "f"), rng.uniform(0.5, 1, (side, side))
    x[20:70, 30:80] = np.nan
    got = on_device(device, "convolve", x, weights=weights, nan_policy="omit")
    assert np.isnan(got).sum() == (51 - side) ** 2
    check(device, "convolve", x, weights=weights, nan_policy="omit")


@pytest.mark.parametrize("mode", MODES)
def test_large_kernels_go_by_signals_routes(monkeypatch, device, rng, mode):
    monkeypatch.setattr("fastconv.filters.lowering._BAND_BYTES", 1 << 14)
    monkeypatch.setattr("fastconv.ndimage._rewrites._LEAST_TRANSFORMED_PRODUCTS", 0)
    photo, options = pixels(rng, (150, 20, 3), "B"), {"mode": mode, "cval": 2.5, "axes": (0, 1)}
    options |= {"weights": rng.random((9, 24)) / 108, "origin": (-1, 5)}
    holed = np.where(photo < 50, np.nan, photo).astype(np.float32)
    with fc.profile() as profile:
        check(device, "correlate", photo, "f", **options)
    assert len(profile.rows) > 1
    check(device, "convolve", photo, cast="round", **options)
    check(device, "convolve", holed, nan_policy="omit", **options)


@pytest.mark.parametrize("cast", ["truncate", "round"])
def test_very_wide_passes_are_made_apart(rng, cast):
    options = {"size": (60, 55, 50), "mode": "constant", "cval": 100}
    with fc.profile() as profile:
        check("cpu", "uniform_filter", pixels(rng, (31, 29, 27), "h"), cast=cast, **options)
    assert sum(row.calls for row in profile.rows) == 3


def test_a_fortran_array_gives_a_c_array_as_in_scipy(rng):
    x = pixels(rng, (260, 300), "f").T
    check("cpu", "sobel", x)
    assert ndimage.sobel(x).flags.c_contiguous


@pytest.mark.heavy
def test_ctrl_c_stops_a_long_filter():
    run_python("""
        import os, signal, threading, time, numpy as np
        from fastconv import ndimage
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x, weights = np.ones((9000, 9000), np.uint8), np.full((99, 99), 0.1)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.perf_counter()
        try:
            ndimage.correlate(x, weights)
        except KeyboardInterrupt:
            assert time.perf_counter() - start < 1.5
        else:
            raise AssertionError("it was not interrupted")
    """)


def test_omit_takes_a_nan_fill_as_missing(device):
    options = {"size": 3, "mode": "constant", "cval": np.nan, "nan_policy": "omit"}
    assert on_device(device, "uniform_filter", np.uint8([2, 4, 6]), **options).tolist() == [3, 4, 5]


def test_a_kernel_far_longer_than_its_axis(device, rng):
    for mode in MODES:
        check(device, "gaussian_filter", pixels(rng, (1, 5), "f"), sigma=300, mode=mode, cval=2)
        check(device, "uniform_filter", pixels(rng, (2, 5), "f"), size=1001, mode=mode, cval=2)


def test_empty_and_scalar_inputs(device):
    for x in (np.ones((0, 3), np.uint8), np.array(3, np.float32)):
        assert on_device(device, "gaussian_filter", x, sigma=1).tolist() == x.tolist()


def test_bits_do_not_depend_on_the_thread_count(rng):
    x, found = pixels(rng, (300, 700), "f"), set()
    for threads in (1, 2, 5):
        with fc.options(threads=threads):
            results = [ndimage.gaussian_filter(x, 3), ndimage.uniform_filter(x, 37)]
        found.add(np.stack(results).tobytes())
    assert len(found) == 1


def test_a_replay_reads_new_pixels_and_weights(device, rng):
    replay = fc.capture(lambda x, w: ndimage.gaussian_filter(ndimage.convolve(x, w), 1))
    for _ in range(3):
        x, w = pixels(rng, (9, 11), "f"), pixels(rng, (2, 3), "f")
        got = replay(fc.asarray(x, device=device), fc.asarray(w, device=device))
        expected = scipy.ndimage.gaussian_filter(scipy.ndimage.convolve(x, w), 1)
        np.testing.assert_allclose(fc.asarray(got, device="cpu"), expected, atol=0.05)


@pytest.mark.parametrize(
    ("name", "options", "error", "word"),
    [
        ("gaussian_filter", {"sigma": -1}, ValueError, "sigma"),
        ("gaussian_filter", {"sigma": np.nan}, ValueError, "sigma"),
        ("gaussian_filter", {"sigma": 1e12}, MemoryError, "sigma"),
        ("gaussian_filter", {"sigma": (1, 2, 3)}, RuntimeError, "sigma"),
        ("gaussian_filter", {"sigma": 1, "order": -1}, ValueError, "order"),
        ("gaussian_filter", {"sigma": 1, "order": 2**64}, ValueError, "order"),
        ("gaussian_filter", {"sigma": 1, "order": b"xx"}, TypeError, "order"),
        ("gaussian_filter", {"sigma": 1, "radius": 1.5}, ValueError, "radius"),
        ("gaussian_filter", {"sigma": 1, "axes": (0, 0)}, ValueError, "axes"),
        ("gaussian_filter", {"sigma": 1, "order": 1, "nan_policy": "omit"}, ValueError, "nan_"),
        ("gaussian_filter1d", {"sigma": 1, "axis": 2}, ValueError, "axis"),
        ("uniform_filter1d", {"size": 0}, RuntimeError, "size"),
        ("uniform_filter", {"size": np.inf}, MemoryError, "size"),
        ("correlate", {"weights": np.ones(3)}, RuntimeError, "weights"),
        ("correlate", {"weights": [["a"]]}, ValueError, "weights"),
        ("correlate", {"weights": [[1, -1]], "nan_policy": "omit"}, ValueError, "weights"),
        ("correlate", {"weights": [[1j]]}, RuntimeError, "output"),
        ("correlate1d", {"weights": np.ones(4), "origin": 2}, ValueError, "origin"),
        ("convolve1d", {"weights": []}, RuntimeError, "weights"),
        ("sobel", {"mode": "symm"}, RuntimeError, "mode"),
        ("sobel", {"cast": "floor"}, ValueError, "cast"),
        ("laplace", {"nan_policy": "raise"}, ValueError, "nan_policy"),
        ("laplace", {"cval": "0"}, TypeError, "cval"),
        ("laplace", {"input": np.ones((4, 5), np.float16)}, RuntimeError, "input"),
        ("laplace", {"input": np.ones((5, 4))}, RuntimeError, "output"),
        ("laplace", {"input": np.ma.ones((4, 5))}, TypeError, "input"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(name, options, error, word):
    output = np.full((4, 5), 7.0)
    with pytest.raises(error, match=word):
        getattr(ndimage, name)(**{"input": np.ones((4, 5)), "output": output} | options)
    assert (output == 7).all()


def test_a_gpu_refuses_other_types(gpu):
    with pytest.raises(TypeError, match="input must be uint8"):
        ndimage.laplace(fc.asarray(np.ones(3, np.int32), device=gpu))


def test_memory_maps(tmp_path, rng):
    x = pixels(rng, (40, 50), "H")
    x.tofile(tmp_path / "x")
    source = np.memmap(tmp_path / "x", x.dtype, "r", shape=x.shape)
    target = np.memmap(tmp_path / "y", np.float32, "w+", shape=x.shape)
    assert ndimage.sobel(source, output=target) is target
    np.testing.assert_array_equal(target, scipy.ndimage.sobel(x, output=np.float32))


@pytest.mark.parametrize("name", NAMES)
def test_dask_arrays_stay_lazy(rng, name):
    da = pytest.importorskip("dask.array")
    dice, function, x = random.Random(name), getattr(ndimage, name), pixels(rng, (13, 17), "d")
    for mode in dice.sample(MODES, 2) if name != "correlate" else MODES:
        options = nd_filters.random_options(dice, name, 2, widest=9) | {"mode": mode}
        lazy = function(da.from_array(x, (7, dice.randint(2, 9))), **options)
        assert isinstance(lazy, da.Array)
        np.testing.assert_allclose(
            lazy.compute(scheduler="sync"), function(x, **options), atol=1e-10
        )


def test_a_zarr_array_says_how_to_stay_lazy():
    stored = pytest.importorskip("zarr").ones((4, 4), chunks=(2, 2))
    for call in (ndimage.laplace, lambda x: ndimage.correlate(x, [[1, -1]])):
        with pytest.warns(UserWarning, match="from_zarr") as caught:
            assert not call(stored).any()
        assert caught[0].filename == __file__


def test_scikit_image_gives_the_same_results(monkeypatch, rng):
    skimage = pytest.importorskip("skimage")
    image = scipy.ndimage.gaussian_filter(rng.random((60, 70)) ** 200, 3) * 100

    def results():
        blobs = skimage.feature.blob_log(image, max_sigma=5, num_sigma=4, threshold=0.05)
        return skimage.filters.gaussian(image, 2), skimage.filters.sobel(image), blobs

    expected, used = results(), set()
    for name in NAMES:

        def swapped(*arguments, name=name, **options):
            used.add(name)
            return getattr(ndimage, name)(*arguments, **options)

        monkeypatch.setattr(scipy.ndimage, name, swapped)
    for got, wanted in zip(results(), expected, strict=True):
        assert wanted.size
        np.testing.assert_allclose(got, wanted, atol=1e-12)
    assert used == {"gaussian_filter", "convolve", "gaussian_laplace"}


def test_the_magnitude_of_one_unsmoothed_axis_is_not_negative():
    x = np.float32([1, -2, 3])
    np.testing.assert_array_equal(ndimage.gaussian_gradient_magnitude(x, 0), abs(x))
