"""Norms, pools, resizing, losses and dropout: their edge cases, their layers, and PyTorch's."""

import inspect
import pickle

import numpy as np
import oracle_layers
import pytest
from targets import On, assert_close, assert_same, normal, ones, to_host

import fastconv as fc
from fastconv import nn

SIGNAL, IMAGE, VOLUME = (3, 4, 11), (2, 4, 7, 9), (2, 4, 5, 6, 7)
WINDOW = {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}
LAYERS = [
    ("BatchNorm1d", {"num_features": 4}, SIGNAL),
    ("BatchNorm3d", {"num_features": 4, "momentum": 0.3}, VOLUME),
    ("GroupNorm", {"num_groups": 2, "num_channels": 4}, VOLUME),
    ("GroupNorm", {"num_groups": 4, "num_channels": 4, "affine": False}, SIGNAL),
    ("LayerNorm", {"normalized_shape": (7, 9)}, IMAGE),
    ("LayerNorm", {"normalized_shape": 11, "bias": False}, SIGNAL),
    ("MaxPool1d", WINDOW, SIGNAL),
    ("MaxPool3d", WINDOW, VOLUME),
    ("AvgPool1d", WINDOW, SIGNAL),
    ("AvgPool3d", WINDOW, VOLUME),
    ("AvgPool3d", WINDOW | {"count_include_pad": False}, VOLUME[1:]),
    ("AdaptiveAvgPool2d", {"output_size": (3, None)}, IMAGE),
    ("AdaptiveAvgPool2d", {"output_size": 1}, IMAGE),
    ("Upsample", {"scale_factor": 1.7}, VOLUME),
    ("Upsample", {"size": (23, 4)}, IMAGE),
    ("Upsample", {"scale_factor": 0.6, "mode": "linear"}, SIGNAL),
    ("Upsample", {"size": (1, 20), "mode": "bilinear", "align_corners": True}, IMAGE),
    ("Upsample", {"scale_factor": (2, 1.5, 2.2), "mode": "trilinear"}, VOLUME),
    ("Upsample", {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True}, IMAGE),
    ("AvgPool2d", {"kernel_size": 2, "ceil_mode": True, "divisor_override": 3}, IMAGE),
    ("AvgPool3d", WINDOW | {"count_include_pad": False, "divisor_override": 5}, VOLUME),
    ("BatchNorm2d", {"num_features": 4, "bias": False}, IMAGE),
    ("GroupNorm", {"num_groups": 2, "num_channels": 4, "bias": False}, IMAGE),
    ("Identity", {}, SIGNAL),
]


def last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


@pytest.mark.parametrize(("name", "options", "shape"), LAYERS)
def test_layers_train_as_pytorchs(device, name, options, shape):
    torch = pytest.importorskip("torch")
    if "bias" in options and "bias" not in inspect.signature(getattr(torch.nn, name)).parameters:
        pytest.skip("needs a later PyTorch")
    theirs, ours = getattr(torch.nn, name)(**options), getattr(nn, name)(**options)
    for key, array in ours.state_dict().items():
        assert_same(array, theirs.state_dict()[key].numpy())
    for seed, parameter in enumerate(theirs.parameters()):
        parameter.data = torch.from_numpy(normal(*parameter.shape, seed=seed))
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    ours, put = pickle.loads(pickle.dumps(ours)).to(device), On(device).put
    for x in (normal(*shape), last(normal(*shape, seed=1))):  # the second adds to each `grad`
        leaf = torch.tensor(x, requires_grad=True)
        y = theirs(leaf)
        y.backward(torch.from_numpy(grad := normal(*y.shape, seed=2)))
        assert_close(ours(put(x)), y.detach().numpy())
        assert_close(ours.backward(put(grad)), leaf.grad.numpy())
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(mine.grad, other.grad.numpy())
    assert_close(nn.freeze(ours)(put(x)), theirs.eval()(leaf).detach().numpy())


def test_losses_and_sampling_are_pytorchs():
    torch = pytest.importorskip("torch")
    functional, x, target = torch.nn.functional, normal(*IMAGE), abs(normal(*IMAGE, seed=1))
    for name in ("mse_loss", "l1_loss", "binary_cross_entropy_with_logits"):
        expected = getattr(functional, name)(torch.tensor(x), torch.tensor(target))
        assert_close(getattr(fc, name)(x, target), expected.numpy())
    labels, leaf = target.argmax(1), torch.tensor(x, requires_grad=True)
    options = {"ignore_index": 2, "label_smoothing": 0.3}
    (loss := functional.cross_entropy(leaf, torch.tensor(labels), **options)).backward()
    assert_close(fc.cross_entropy(x, labels, **options), (loss.detach().numpy(), leaf.grad.numpy()))
    for size in range(1, 40):
        ramp = np.arange(size, dtype=np.float32)[None, None]
        for how in [
            *({"size": n} for n in range(1, 60, 3)),
            *({"scale_factor": s} for s in (1.1, 2.1)),
        ]:
            assert_same(
                fc.interpolate(ramp, **how), functional.interpolate(torch.tensor(ramp), **how)
            )


CALLS = [
    lambda x: fc.group_norm(x, 2),
    lambda x: fc.batch_norm_train(x).output,
    lambda x: fc.interpolate(x, scale_factor=2),
    lambda x: getattr(fc, f"max_pool{x.ndim - 2}d")(x, 2),
    lambda x: getattr(fc, f"avg_pool{x.ndim - 2}d")(x, 2),
    lambda x: fc.log_softmax(x, 1),
]


@pytest.mark.parametrize("shape", [SIGNAL, VOLUME])
def test_results_keep_the_memory_order_and_the_type(shape):
    x = normal(*shape)
    for call in CALLS:
        assert call(x).flags.c_contiguous
        assert np.moveaxis(call(last(x)), 1, -1).flags.c_contiguous
        assert_same(call(x[..., ::-1].astype(">f4")), call(x[..., ::-1].copy()))
        assert [call(x.astype(t)).dtype for t in ("f2", "f8", "i1")] == ["f2", "f8", "f4"]
    turned = np.moveaxis(last(x), 1, -1).swapaxes(0, 1)
    assert fc.layer_norm(turned, 4).strides == turned.strides


def test_pools_write_to_out():
    x, out = normal(*VOLUME), np.zeros((2, 4, 2, 3, 6), np.float32)[..., ::2]
    for pool in (fc.max_pool3d, fc.avg_pool3d):
        assert pool(x, 2, out=out) is out
        assert_same(out, pool(x, 2))


@pytest.mark.parametrize(("centre", "spread"), [(1e4, 1), (0, 1e15), (3e38, 0)])
def test_norms_survive_large_values(target, centre, spread):
    x, on = np.float32(centre + spread * normal(3, 4, 300)), On(target)
    bound = 1e-5 if target == "cpu" else 1e-3  # a GPU rounds the mean to float32
    for name, argument in (("layer_norm", 300), ("group_norm", 2)):
        expected, _ = oracle_layers.LAYERS[name](x.astype(float), argument)
        np.testing.assert_allclose(getattr(on, name)(x, argument), expected, 0, bound)


def test_squares_may_overflow_on_the_cpu(isa):
    x = normal(3, 2, 20)
    for name, argument in (("layer_norm", 20), ("group_norm", 1)):
        norm = getattr(fc, name)
        assert_close(norm(x * np.float32(1e30), argument, eps=0), norm(x, argument, eps=0))
    assert_close(
        fc.layer_norm(1e300 * x.astype(float), 20), fc.layer_norm(x.astype(float), 20, eps=0)
    )


def test_a_nan_reaches_only_the_results_that_read_it(target):
    x, on = ones(2, 4, 20), On(target)
    x[1, 2, 5] = np.nan
    assert np.isnan(on.layer_norm(x, 20)).sum() == 20
    assert np.isnan(on.group_norm(x, 2)).sum() == 40
    for array in (x, last(x)):
        y = on.interpolate(array, 39, mode="linear", align_corners=True)
        assert np.argwhere(np.isnan(y)).tolist() == [[1, 2, 9], [1, 2, 10], [1, 2, 11]]


def test_ignored_labels_count_for_nothing(target):
    logits, on = normal(2, 3, 5), On(target)
    logits[0, :, 1], logits[1, 0] = np.nan, -np.inf
    labels = np.uint8([[0, 255, 1, 2, 0], [1, 1, 2, 255, 2]])
    loss, grad = on.cross_entropy(logits, labels, ignore_index=255)
    kept = labels != 255
    expected = fc.cross_entropy(logits.swapaxes(1, 2)[kept], labels[kept])
    assert_close((loss, grad.swapaxes(1, 2)[kept]), expected)
    assert not grad.swapaxes(1, 2)[~kept].any()
    loss, grad = on.cross_entropy(logits, np.full((2, 5), -100))
    assert np.isnan(loss)
    assert not grad.any()


def test_resizing_and_losses_have_second_derivatives():
    def loss(x):
        y = fc.interpolate(x, scale_factor=2, mode="linear")
        return fc.binary_cross_entropy_with_logits(y, np.ones(y.shape))

    x, direction = np.float64([[[0, 0, 1]]]), np.float64([[[1, -2, 3]]])
    first = fc.grad(loss)
    expected = (first(x + 1e-6 * direction) - first(x - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(fc.grad(lambda x: (first(x) * direction).sum())(x), expected, 1e-6)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: fc.group_norm(x, 3), "divide"),
        (lambda x: fc.group_norm(x[0, 0, 0], 1), r"\(N, C, \.\.\.\)"),
        (lambda x: fc.group_norm(x, 2, ones(3)), "weight"),
        (lambda x: fc.layer_norm(x, 7), "end with"),
        (lambda x: fc.layer_norm(x, 9000), "end with"),
        (lambda x: fc.layer_norm(x, ()), "at least one axis"),
        (lambda x: fc.layer_norm(x, 9, bias=ones(1)), "bias"),
        (lambda x: fc.interpolate(x), "either size or scale_factor"),
        (lambda x: fc.interpolate(x, 2, 2), "either size or scale_factor"),
        (lambda x: fc.interpolate(x, 2, mode="trilinear"), "3 more axes"),
        (lambda x: fc.interpolate(x, 2, mode="bicubic"), "mode"),
        (lambda x: fc.interpolate(x, 2, align_corners=True), "align_corners"),
        (lambda x: fc.interpolate(x, scale_factor=0.1), "side"),
        (lambda x: fc.interpolate(x, scale_factor=1e308), "side"),
        (lambda x: fc.interpolate(x[..., :0], 2), "pixel"),
        (lambda x: fc.adaptive_avg_pool2d(x, 0), "output_size"),
        (lambda x: fc.max_pool1d(x, 2), r"\(N, C, L\)"),
        (lambda x: fc.avg_pool3d(x, (2, 2)), r"\(d, h, w\)"),
        (lambda x: fc.mse_loss(x, x[0]), "target"),
        (lambda x: fc.cross_entropy(x, [0, 1]), "labels"),
        (lambda x: fc.cross_entropy(x, x.argmax(1) + 1), "from 0 to 3"),
        (lambda x: fc.cross_entropy(x, x.argmax(1), label_smoothing=2), "label_smoothing"),
        (lambda x: nn.GroupNorm(2, 6, affine=False)(x), r"\(N, 6, \.\.\.\)"),
        (lambda x: nn.BatchNorm3d(4)(x), "D, H, W"),
        (lambda x: nn.Dropout(1.5), "p must"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(ValueError, match=words):
        call(normal(*IMAGE))


def test_dropout_keeps_the_mean_and_passes_gradients_through_its_mask(device):
    layer, put = nn.Dropout(0.3), On(device).put
    nn.seed(0)
    y = to_host(layer(put(ones(8, 50, 100))))
    assert set(np.unique(y)) == {0, np.float32(1 / 0.7)}
    assert abs(y.mean() - 1) < 0.01
    for axis in range(3):
        assert abs(np.corrcoef(y.ravel(), np.roll(y, 1, axis).ravel())[0, 1]) < 0.02
    assert_same(layer.backward(put(ones(8, 50, 100))), y)
    assert_same(layer.eval()(put(y)), y)
    assert_same(nn.Dropout(1)(put(y)), 0 * y)


def test_dropout_draws_splitmix64s_numbers():
    """The first outputs of Vigna's reference code from the state 1234567, as fractions of 2**64."""
    numbers = np.array([6457827717110365317, 3203168211198807973, 9817491932198370423]) / 2**64
    for p in (0.17, 0.18, 0.35, 0.351, 0.53, 0.533):
        fc.ops.dropout.streams.on("cpu")[0] = 1234567
        drawn = [*nn.Dropout(p)(ones(2)), *nn.Dropout(p)(ones(1))]
        assert list(map(bool, drawn)) == list(numbers >= p)


def test_every_call_draws_a_new_mask_that_the_seed_fixes(device):
    layer, x = nn.Dropout(), ones(*IMAGE)
    nn.seed(1)
    expected = [layer(x) for _ in range(8)]
    assert len({mask.tobytes() for mask in expected}) == 8
    placed = On(device).put(last(x))
    for wrap in (lambda f: f, fc.compile, fc.capture, lambda f: fc.capture(fc.compile(f))):
        twice = wrap(lambda x: (layer(x), layer(x)))
        for _ in range(2):
            nn.seed(1)
            assert_same(tuple(y for _ in range(4) for y in twice(placed)), tuple(expected))


@pytest.mark.parametrize(("narrow", "wide"), ["fd", "ef", "hd"])
def test_a_long_row_is_normalised_in_the_type_of_its_wider_bias(narrow, wide):
    x, bias = (9 * normal(2, 9000)).astype(narrow), np.ones(9000, wide)
    exact = x.astype(float)
    exact = (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True) + 1
    got = fc.layer_norm(x, 9000, None, bias, eps=0)
    assert got.dtype == wide
    np.testing.assert_allclose(got, exact, rtol=0, atol=50 * np.finfo(wide).eps)
