"""`fc.Array`: transfers, views, arithmetic, pickling and DLPack."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from simulated_gpu import GPU, NAME, Foreign
from targets import assert_same, channels_last, integers, ones

import fastconv as fc

X = integers(2, 3, 4, 5)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "float16", "int32", ">f4", "int64", "complex64"]
)
def test_values_survive_a_round_trip(gpu, dtype):
    for x in (X, X[::-1, :, ::2], X[0, 0, 0, :3], X[:0], X[0, 0, 0, 0, ...]):
        array = fc.asarray(x.astype(dtype), device=gpu)
        assert (array.shape, array.ndim, array.size, array.device) == (x.shape, x.ndim, x.size, gpu)
        assert array.dtype == np.dtype(dtype).newbyteorder("=")
        assert_same(array.numpy(), x.astype(dtype))


def test_channels_last_survives_transfers_and_pickling(gpu):
    x = channels_last(X)
    array = fc.asarray(x, device=gpu)
    for moved in (array, array.numpy(), pickle.loads(pickle.dumps(array))):
        assert moved.strides == x.strides
        assert_same(moved, x)


def test_asarray_copies_only_to_move_or_convert(gpu):
    x = X.copy()
    array = fc.asarray(x, device=gpu)
    assert fc.asarray(x) is x
    assert fc.asarray(array) is array
    assert fc.asarray(array, device=gpu.removesuffix(":0"), dtype="float32") is array
    x[...] = 0
    assert_same(array, X)
    converted = fc.asarray(array, dtype="int32")
    assert (converted.device, converted.dtype) == (gpu, np.int32)
    assert_same(converted, X)


def test_nothing_leaves_a_gpu_unasked(gpu):
    array = fc.asarray(X, device=gpu)
    with pytest.raises(TypeError, match=r"\.numpy\(\)"):
        np.asarray(array)
    with pytest.raises(ValueError, match="must share a device"):
        X + array
    with pytest.raises(TypeError, match="can hold complex"):
        fc.asarray([1j], device=gpu, dtype="float32")


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(),
        lambda x: x.transpose(0, -1, 1, 2),
        lambda x: x.transpose((1, 0, 2, 3)).reshape(-1, 4),
        lambda x: x.reshape((6, 20))[1:, ::-3],
        lambda x: x.transpose(0, 2, 3, 1).reshape(2, 1, 4, 5, 3),
        lambda x: x[1, ..., None, -2],
        lambda x: x[:, 5:],
        lambda x: x[1, 2, 3, 4:].reshape(()),
    ],
)
def test_views_match_numpy(gpu, view):
    array = view(fc.asarray(X, device=gpu))
    assert_same(array, view(X))
    assert_same(array + 1, view(X) + 1)


def test_views_share_memory(gpu):
    array = fc.asarray(ones(4, 6), device=gpu)
    part = array.reshape(2, 12).transpose()[3]
    part *= 4
    part += part
    part -= 3
    assert np.flatnonzero(array.numpy() == 5).tolist() == [3, 15]


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda x: x.reshape(7, -1), ValueError),
        (lambda x: x.reshape(-1, -1), ValueError),
        (lambda x: x.transpose(0, 0, 1, 2), ValueError),
        (lambda x: x[2], IndexError),
        (lambda x: x[0, 0, 0, 0, 0], IndexError),
        (lambda x: x[[0, 1]], TypeError),
        (float, TypeError),
        (lambda x: fc.Array(X, x), TypeError),
    ],
)
def test_misuse_is_refused(gpu, misuse, error):
    with pytest.raises(error):
        misuse(fc.asarray(X, device=gpu))


@pytest.mark.parametrize(
    "expression",
    [
        lambda a, b: a + b,
        lambda a, b: a - b,
        lambda a, b: b - a,
        lambda a, b: a * b,
        lambda a, b: 2 + a - 0.5,
        lambda a, b: 3 - a * 2,
        lambda a, b: np.float32(4) * -b,
    ],
)
def test_arithmetic_matches_numpy(gpu, expression):
    b = integers(3, 1, 5)
    assert_same(expression(fc.asarray(X, device=gpu), fc.asarray(b, device=gpu)), expression(X, b))


def test_one_element_converts_to_a_scalar(gpu):
    array = fc.asarray(np.float32([0, 2.5]), device=gpu)
    assert [(float(x), int(x), bool(x)) for x in array] == [(0, 0, False), (2.5, 2, True)]


def test_from_dlpack_shares_memory_and_keeps_strides():
    x = channels_last(X)[:, ::-1, 1:]
    foreign = Foreign(x)
    array = fc.from_dlpack(foreign)
    assert (array.device, array.strides, foreign.streams) == (NAME, x.strides, [GPU.dlpack_stream])
    x += 1
    assert_same(array, x)


def test_a_producer_from_before_dlpack_1_is_accepted():
    class Old(Foreign):
        def __dlpack__(self, stream):
            return self.array.__dlpack__()

    assert_same(fc.from_dlpack(Old(X.copy())), X)


def test_a_foreign_array_may_be_overwritten_as_soon_as_the_call_returns():
    for function in (lambda x: fc.activate(x, "relu"), lambda x: fc.add(x, 0, activation="relu")):
        for call in (function, fc.capture(function)):
            x = X.copy()
            y = call(Foreign(x))
            x[...] = 99
            assert_same(y, np.maximum(X, 0))


def test_a_wrapped_array_stays_asynchronous_and_keeps_its_owner_alive():
    x = X.copy()
    alive = weakref.ref(x)
    y = fc.from_dlpack(Foreign(x)) * 2
    del x
    assert GPU.queue
    assert alive() is not None
    assert_same(y, 2 * X)
    gc.collect()
    assert alive() is None


def test_overlap_is_seen_between_two_wrappings_of_one_tensor():
    x = integers(40)
    expected = x[:-1] + 1
    fc.add(Foreign(x[:-1]), 1, out=Foreign(x[1:]))
    assert_same(x[1:], expected)


def test_a_read_only_tensor_is_not_written():
    with pytest.raises(ValueError, match=r"out .*read-only"):
        fc.activate(Foreign(X.copy()), "relu", out=Foreign(np.broadcast_to(X, X.shape)))


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_an_export_keeps_memory_alive_until_its_consumer_is_done(max_version):
    array = fc.asarray(channels_last(X), device=NAME)[1:]
    memory = weakref.ref(array._storage.memory)
    unused, used = (array.__dlpack__(stream=9, max_version=max_version) for _ in range(2))
    assert GPU.exported_to == 9

    class Producer:
        def __dlpack__(self, **_):
            return used

    shared = np.from_dlpack(Producer())
    fc.multiply(array, 2, out=array)
    fc.synchronize(NAME)
    del array, unused
    assert_same(shared, 2 * X[1:])
    assert memory() is not None
    del shared
    assert memory() is None


def test_an_export_copies_only_if_asked_or_reversed():
    array = fc.asarray(X, device=NAME)
    assert np.shares_memory(np.from_dlpack(array), np.from_dlpack(array, copy=False))
    assert not np.shares_memory(np.from_dlpack(array), np.from_dlpack(array, copy=True))
    assert_same(np.from_dlpack(array[::-1]), X[::-1])
    with pytest.raises(BufferError, match="needs a copy"):
        array[::-1].__dlpack__(copy=False)
    with pytest.raises(BufferError, match="dl_device"):
        array.__dlpack__(dl_device=(2, 0))


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs device=")
def test_numpy_may_ask_for_a_copy_on_the_host(gpu):
    array = fc.asarray(X, device=gpu)
    for index in (..., slice(None, None, -1), (0,) * X.ndim, slice(0)):
        assert_same(np.from_dlpack(array[index], device="cpu"), X[index])
    np.from_dlpack(array, device="cpu", copy=True)[...] = 0
    assert_same(array, X)
    with pytest.raises(BufferError, match="copy is False"):
        np.from_dlpack(array, device="cpu", copy=False)


def test_cpu_tensors_of_pytorch():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X.copy())
    out = torch.empty_like(x)
    assert type(fc.activate(x, "relu", out=out)) is np.ndarray
    assert_same(out.numpy(), np.maximum(X, 0))
    assert np.shares_memory(fc.from_dlpack(x), x.numpy())
    for unusable in (x.bfloat16(), x.clone().requires_grad_()):
        with pytest.raises(TypeError, match="x cannot be shared through DLPack"):
            fc.activate(unusable, "relu")


def test_a_pytorch_tensor_busy_on_another_stream():
    torch = pytest.importorskip("torch")
    if "cuda:0" not in fc.devices() or not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")
    w = torch.ones(4, 8, 3, 3, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(8, 8, 512, 512, device="cuda")
        for _ in range(200):
            x += 1
        y = fc.conv2d(x, w)
        x.fill_(np.nan)
        del x
    assert (y.numpy() == 200 * 72).all()


def test_python_integers_do_not_wrap_into_a_narrow_type(device):
    with pytest.raises(ValueError, match="integers that int8 cannot"):
        fc.asarray([1, 300], device=device, dtype="int8")
    wrapped = fc.asarray(np.array([1, 300]), device=device, dtype="int8")
    assert fc.asarray(wrapped, device="cpu").tolist() == [1, 44]
