"""Loading a model to train it, and exporting one."""

import copy
import io
import pickle

import numpy as np
import onnx
import pytest
from onnx_models import assert_agree, build, by_onnxruntime, run
from targets import assert_close, normal, to_host

import fastconv as fc
from fastconv import nn

X = normal(3, 4, 6, 8)
WEIGHTS = {"conv.w": normal(4, 4, 3, 3) / 6, "train": normal(4), "gain": np.array(1.5, "f")}
STATISTICS = {"mean": normal(4, seed=1), "var": normal(4, seed=2) ** 2}
BODY = """a = Conv<pads=[1,1,1,1]>(x, "conv.w") b = BatchNormalization(a, train, train, mean, var)
    d = Div(b, root) e = Erf(d) f = Add(e, one) g = Mul(b, f) h = Mul(g, half)
    r = Resize(h, , scales) y = Mul(r, gain)"""


def loaded():
    fixed = {"root": 2**0.5, "one": 1.0, "half": 0.5, "scales": [1.0, 1, 2, 2]}
    return fc.onnx.load(build(BODY, {"x": X}, **WEIGHTS, **STATISTICS, **fixed))


def by_hand(weights, x):
    w, term, gain = weights
    y = fc.batch_norm(
        fc.conv2d(x, w, padding=1), **STATISTICS, weight=term, bias=term, activation="gelu"
    )
    return fc.upsample_nearest2d(y, 2) * gain


def test_only_weights_become_parameters():
    model = loaded()
    assert [name for name, _ in model.named_parameters()] == list(WEIGHTS)
    np.testing.assert_equal(model.state_dict(), WEIGHTS | STATISTICS)


def test_weights_in_constant_nodes_train_where_there_are_no_others():
    body = "w = Constant<value_floats=[1.0, 2.0]>() k = Constant<value_float=3.0>() "
    body += "a = Mul(x, w) y = Mul(a, k)"
    model = fc.onnx.load(build(body, {"x": X[0, 0, 0]}))
    assert list(model.state_dict()) == ["w"]
    assert model([1, 1]).tolist() == [3, 6]


def test_a_loaded_model_has_the_right_gradients_and_learns(device):
    model, x = loaded().to(device), fc.asarray(X, device=device)
    backward = nn.differentiate(lambda x: np.mean(model(x) ** 2))
    sgd, first = fc.optim.SGD(model.parameters(), lr=0.002), backward(x)
    expected = fc.grad(lambda weights: np.mean(by_hand(weights, X) ** 2))(list(WEIGHTS.values()))
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        assert_close(parameter.grad, gradient)
    assert_close(model(x), by_hand(WEIGHTS.values(), X))
    sgd.step()
    assert to_host(backward(x)) < to_host(first)
    assert_close(model(x), by_hand([to_host(p.data) for p in model.parameters()], X))


def test_a_loaded_model_is_copied_saved_frozen_and_exported(tmp_path):
    model = loaded()
    model.parameters()[-1].data = 3
    expected = 2 * by_hand(WEIGHTS.values(), X)
    nn.save(model, tmp_path / "tuned.safetensors")
    nn.load(restored := loaded(), tmp_path / "tuned.safetensors")
    pickled = pickle.dumps(model)
    assert b"fastconv.onnx._" not in pickled
    for other in (
        restored,
        pickle.loads(pickled),
        copy.deepcopy(model),
        nn.freeze(model),
        nn.freeze(model, trace=True),
    ):
        assert_close(other(X), expected)
    assert_close(run(exported(model, X), {"input": X})[0], expected)


def test_a_model_that_splits_is_called_but_not_traced():
    model = fc.onnx.load(build("y = NonZero(x) z = Neg(x)", {"x": X[0, 0, 0]}, "y z"))
    assert [y.tolist() for y in model(np.float32([0, 2]))] == [[[1]], [0, -2]]
    with pytest.raises(TypeError, match="NonZero node 'y' needs the values of 'x'"):
        fc.compile(model)(np.float32([0, 2]))
    with pytest.raises(TypeError, match=r"takes the inputs \['x'\], got 2"):
        model(X, X)


def exported(model, inputs, **options):
    fc.onnx.export(model, inputs, file := io.BytesIO(), **options)
    proto = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(proto, full_check=True)
    return proto


def network():
    body = nn.Sequential(
        nn.Conv2d(4, 4, 3, padding="same", groups=2), nn.BatchNorm2d(4), nn.Dropout(0.5)
    )
    head = nn.MaxPool2d(3, stride=2, ceil_mode=True), nn.GlobalAvgPool2d(), nn.Linear(4, 2)
    return nn.Sequential(nn.Residual(body), nn.Activation("silu"), *head)


def test_export_writes_eval_mode_under_the_models_own_keys(device, tmp_path):
    model = network().to(device)
    model(fc.asarray(X, device=device))
    fc.onnx.export(model, fc.asarray(X[:1], device=device), tmp_path / "model.onnx")
    assert all(module.training for module in model.modules())
    expected = np.ascontiguousarray(model.to("cpu").eval()(X))
    assert_agree(by_onnxruntime(tmp_path / "model.onnx", {"input": X}), [expected])
    np.testing.assert_equal(fc.onnx.load(tmp_path / "model.onnx").state_dict(), model.state_dict())


W, V = normal(4, 4, 3, 3), normal(4)
FUNCTIONS = [
    lambda x: [fc.activate(x, name) for name in fc.specs.activation.ACTIVATION_NAMES],
    lambda x: [
        fc.conv2d(x, W, V, padding=((1, 0), (2, 1)), padding_mode=mode, stride=2)
        for mode in ("reflect", "circular", "replicate")
    ],
    lambda x: fc.conv2d(x[0], W, padding=2, dilation=2, residual=x[0], activation="relu"),
    lambda x: fc.conv_transpose2d(x, W, V, stride=(2, 3), padding=1, output_padding=(1, 0)),
    lambda x: [
        fc.conv1d(x[:, :, 0], W[..., 0], padding="causal"),
        fc.conv3d(x[:, None], W[:, None], padding=1),
        fc.conv_transpose1d(x[:, :, 0], W[..., 0], stride=2),
    ],
    lambda x: [
        fc.avg_pool2d(x, 3, padding=1, count_include_pad=False),
        fc.max_pool1d(x[:, 0], 2),
        fc.avg_pool3d(x[:, None], 2),
    ],
    lambda x: [
        fc.adaptive_avg_pool2d(x, 2),
        fc.adaptive_avg_pool2d(x, (4, 3)),
        fc.upsample_nearest2d(x, (1, 2)),
    ],
    lambda x: [
        fc.interpolate(x, (7, 5), mode="bilinear", align_corners=flag) for flag in (False, True)
    ],
    lambda x: [fc.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "bilinear")],
    lambda x: [
        fc.group_norm(x, 2, V),
        fc.layer_norm(x, (6, 8)),
        fc.softmax(x, 1),
        fc.log_softmax(x),
    ],
    lambda x: [fc.linear(x.transpose(0, 2, 3, 1), W[..., 0, 0], V), x @ x.mT],
    lambda x: [
        x.reshape(len(x), -1),
        x.reshape(2 * len(x) * 4, -1),
        x.sum(0) / len(x),
        np.broadcast_to(x[:, :1], x.shape),
    ],
    lambda x: [
        x[:, ::-1, None, 2, 1::3],
        np.take(x, [3, 0], 1),
        np.concatenate([x, -x]),
        x.var((1, 2)),
        x.argmax(1),
    ],
    lambda x: [
        np.pad(x, ((0, 0), (0, 0), (1, 2), (0, 3)), **how)
        for how in ({}, {"mode": "edge"}, {"mode": "symmetric"}, {"constant_values": (1, 2)})
    ],
    lambda x: [
        np.where((x > 0) & (x != 1), np.log1p(abs(x) * 1e-9) * 1e9, x**3),
        np.ones_like(x),
        (x > 2).any(1),
        x.astype(np.int32),
    ],
    lambda x: [~x.astype(np.int32) & 5 | 8, x.max().T * x],
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=range(len(FUNCTIONS)))
def test_exported_operations_run_on_any_batch(function):
    proto = exported(function, X[:1])
    for x in (X[:1], normal(5, *X.shape[1:])):
        results = function(x)
        expected = [
            np.array(y, order="C") for y in (results if type(results) is list else [results])
        ]
        assert_agree(by_onnxruntime(proto, {"input": x}), expected)
        assert_agree(run(proto, {"input": x}), expected)


def test_an_empty_image_is_upsampled_in_an_export():
    empty = X[:, :, :0]
    proto = exported(lambda x: fc.upsample_nearest2d(x, 3), empty)
    assert run(proto, {"input": empty})[0].shape == (3, 4, 0, 24)


def test_swapped_bytes_are_exported_and_run():
    swapped = X.astype(X.dtype.newbyteorder())
    proto = exported(lambda x: x.mT * swapped[0].mT, swapped)
    assert_close(run(proto, {"input": swapped})[0], (X * X[0]).mT)


def test_export_says_what_it_cannot_write():
    with pytest.raises(NotImplementedError, match="gaussian_filter cannot be written"):
        exported(lambda x: fc.ndimage.gaussian_filter(x, 1), X)
    for function in (lambda x: sum(x), lambda x: x.reshape(3, 4, 48), lambda x: x * len(x) ** 2):
        with pytest.raises(ValueError, match="dynamic_batch=False"):
            exported(function, X)
        assert_close(run(exported(function, X, dynamic_batch=False), {"input": X})[0], function(X))


def test_an_exported_tanh_of_float64_runs_on_a_gpu(gpu):
    if gpu.startswith("metal"):
        pytest.skip("Metal has no float64")
    x, file = X.astype(np.float64), io.BytesIO()
    fc.onnx.export(lambda x: np.tanh(x), x, file)
    (y,) = fc.onnx.InferenceSession(file.getvalue(), device=gpu).run(None, {"input": x})
    assert_close(y, np.tanh(x))
