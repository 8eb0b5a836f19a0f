"""NumPy's functions of GPU arrays, against NumPy. The simulated GPU runs the CPU's kernels."""

import itertools
import math
import operator

import numpy as np
import numpy_cases
import pytest
from numpy_cases import TYPES, assert_matches, awkward, pairs
from simulated_gpu import NAME
from targets import channels_last, integers, normal, to_host

import fastconv as fc
from fastconv.arrays.operators import IMPLEMENTATIONS
from fastconv.ops import pointwise, ufuncs
from fastconv.ops.elementwise import evaluate, expression_of
from fastconv.specs.elementwise import MAX_INPUTS, Terms, as_activation_term

UFUNCS = sorted((f for f in IMPLEMENTATIONS if isinstance(f, np.ufunc)), key=lambda f: f.__name__)
UFUNCS.remove(np.matmul)
FLOAT32 = np.dtype(np.float32)
X = integers(2, 3, 4, 5)


def put(x, device=NAME):
    return fc.asarray(x, device=device) if isinstance(x, np.ndarray) else x


def on_gpu(device):
    return NAME if device == "cpu" else device


def agrees(function, *arguments, device=NAME, ulps=4):
    """Gives NumPy's values and type, or raises as NumPy does."""
    note = f"{function} of {[getattr(x, 'dtype', x) for x in arguments]}"
    with np.errstate(all="ignore"):
        try:
            expected = function(*arguments)
        except (TypeError, ValueError, OverflowError, IndexError) as error:
            kind = next(k for k in (TypeError, ValueError, Exception) if isinstance(error, k))
            with pytest.raises(type(error) if kind is Exception else kind):
                function(*(put(x, device) for x in arguments))
            return
    assert_matches(function(*(put(x, device) for x in arguments)), expected, ulps, note)


def test_every_row_in_every_type(target):
    types = numpy_cases.types_of(target)
    for dtype in types if target in ("cpu", NAME) else [types[i] for i in (0, 1, 8, 9, 10)]:
        numpy_cases.check_rows(target, dtype)
    numpy_cases.check_fusion(target)


@pytest.mark.parametrize("mode", ["clip", "wrap"])
def test_one_index_is_clipped_or_wrapped(gpu, mode):
    agrees(lambda x: np.take(x, 7, axis=1, mode=mode), X, device=gpu)


def test_a_complex_array_refuses_what_is_no_number():
    agrees(lambda z: z + object(), X.astype(np.complex64))


def test_every_conversion(isa):
    for source in TYPES:
        numpy_cases.check_casts(NAME, source, TYPES)
    for source in TYPES[-2:]:
        numpy_cases.check_float16(NAME, source)


def test_conversions_on_a_gpu(gpu):
    numpy_cases.check_casts(gpu, FLOAT32, [TYPES[i] for i in (0, 2, 8)])
    numpy_cases.check_casts(gpu, np.dtype(np.int16), [TYPES[i] for i in (2, 9, 10)])
    numpy_cases.check_float16(gpu, FLOAT32)


@pytest.mark.parametrize("dtype", TYPES[-2:], ids=str)
def test_transcendental_functions_over_their_whole_range(isa, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.exp2(rng.uniform(limits.minexp - limits.nmant, limits.maxexp - 1, 3000))
    zeros_of_sine = np.pi / 2 * rng.integers(0, 10 ** rng.integers(1, 8, 3000))
    x = np.r_[sizes, zeros_of_sine, rng.uniform(0, 760, 3000), rng.uniform(0, 3, 3000)]
    x = (x * rng.choice([-1, 1], x.size)).astype(dtype)
    for name in ("exp", "log", "log1p", "sin", "cos", "tanh", "sqrt", "floor", "ceil", "rint"):
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
            got = ufuncs.apply(name, x)
            wrong = abs(got - expected) > 3 * abs(np.spacing(expected))
        assert not wrong.any(), (name, x[wrong])
        finite = np.isfinite(expected)
        assert_matches(got[~finite], expected[~finite])
        assert_matches(np.signbit(got[finite]), np.signbit(expected[finite]), note=name)
    exact = np.vectorize(math.erf)(x.astype(float)).astype(dtype)
    assert_matches(ufuncs.apply("erf", x), exact, 4)


@pytest.mark.parametrize("dtype", TYPES[-2:], ids=str)
def test_gelu_keeps_its_digits_in_the_tail(isa, dtype):
    limits = np.finfo(dtype)
    x = np.linspace(0.3 - math.sqrt(-2 * math.log(limits.tiny)), 8, 4000).astype(dtype)
    wide = x.astype(float)
    exact = wide * np.vectorize(math.erfc)(-wide / math.sqrt(2)) / 2
    # One rounding of x changes the tail by x * x roundings.
    bound = limits.eps * (4 + 2 * np.minimum(wide, 0) ** 2) * abs(exact)
    assert (abs(fc.activate(x, "gelu") - exact) <= bound).all()


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_ufuncs_of_one_type(ufunc):
    for dtype in TYPES:
        a, b = pairs(dtype)
        if ufunc is np.power and dtype.kind == "i":
            b = b & 63
        if ufunc is np.reciprocal and dtype.kind != "f":
            with pytest.raises(TypeError, match="does not take"):
                ufunc(put(a))
        else:
            agrees(ufunc, *(a, b)[: ufunc.nin])


@pytest.mark.parametrize("function", [operator.sub, operator.truediv, operator.le, operator.ne])
def test_result_types_of_mixed_arrays_and_scalars(function):
    scalars = [True, -3, 300, 2**63, 2.5, np.uint8(3), np.int64(-3), np.float32(2.5)]
    for first, second in itertools.combinations(TYPES, 2):
        agrees(function, awkward(first, 40), awkward(second, 40, seed=1), ulps=0)
    for dtype, scalar in itertools.product([TYPES[i] for i in (0, 1, 2, 8, 9, 11)], scalars):
        agrees(function, awkward(dtype, 40), scalar, ulps=0)
        agrees(function, scalar, awkward(dtype, 40), ulps=0)


def test_a_numpy_scalar_does_not_widen_float32_on_a_gpu():
    assert_matches(put(X) / np.sqrt(4), X / 2)
    assert_matches(np.int64(3) * put(X), 3 * X)


@pytest.mark.parametrize("exponent", [2, 3, 0.5, -1, 1, 0, 2.5, -2, 7])
def test_powers(exponent):
    for dtype in map(np.dtype, ("float32", "int16", "bool")):
        if dtype.kind != "b" or exponent != 2:  # which NumPy's operator alone squares as int8
            agrees(operator.pow, awkward(dtype), exponent)
    agrees(operator.pow, 1.5, awkward(FLOAT32))


def test_scalars_that_compare_equal_do_not_share_a_plan():
    x = put(np.float32([1]))
    assert [float(1 / (x * zero)) for zero in (0.0, -0.0, 0.0)] == [np.inf, -np.inf, np.inf]
    assert [float(1 / fc.multiply(x, zero)) for zero in (0.0, -0.0)] == [np.inf, -np.inf]
    x = put(np.int8([1]))
    assert [(x + one).dtype for one in (1, 1.0, True)] == [np.int8, np.float64, np.int8]


CALLS = [
    lambda x: np.where(x > 0, x, 0.5),
    lambda x: np.where(x[0, 0], x[:, :1], -x),
    lambda x: np.clip(x, -1, 2),
    lambda x: x.clip(max=x[0]),
    lambda x: np.clip(x.astype("int8"), -300, 1),
    lambda x: np.clip(x, np.nan, None),
    lambda x: ((x > 0) & ~(x == 2) | (x < -3)).astype(np.int32).sum(1, np.int32),
    lambda x: np.zeros_like(x, "int8") + np.ones_like(x) * np.full_like(x, 2.5),
    lambda x: x @ x[0, 0].T,
    lambda x: x.mT.copy().flatten(),
    lambda x: x.transpose(2, 0, 3, 1).reshape(2, 2, -1),
    lambda x: np.reshape(x[:, :, ::2], (6, 2, 5)),
    lambda x: x.swapaxes(0, -2)[::-1, None, 1, ..., 1:4:2],
    lambda x: np.moveaxis(x, (0, -1), (2, 0)),
    lambda x: np.rollaxis(x, 3, 1),
    lambda x: np.expand_dims(x[:1], (0, -1)).squeeze(1).squeeze(),
    lambda x: np.broadcast_to(x[:, :1], (2, 2, 3, 4, 5)).ravel(),
    lambda x: np.flip(np.flip(x), (1, 2)),
    lambda x: np.concatenate(np.split(x, [1, -1], axis=-1)[::-1], 3),
    lambda x: np.concatenate([x > 0, x.astype("uint8")], axis=None),
    lambda x: np.stack(np.split(x, 2, 2), -2),
    lambda x: np.array_split(x, 3, 3)[1],
    lambda x: np.take(x, [[3, -1], [0, 0]], axis=2),
    lambda x: x.take(7),
    lambda x: x.take([], 0),
    lambda x: x.take([9, -9], 1, mode="clip") + x.take([9, -8], 1, mode="wrap"),
    lambda x: x.take(x.argmax(1)[0, 0], axis=1),
    lambda x: np.pad(x, ((0, 0), (1, 0), (0, 2), (2, 1)), constant_values=(7, -1)),
    lambda x: np.pad(x[:, :0] > 0, 1),
    *(
        lambda x, mode=mode: np.pad(x[:1], [(2, 1), (0, 0), (9, 3), (1, 11)], mode)
        for mode in ("edge", "reflect", "symmetric", "wrap")
    ),
    lambda x: x.sum((0, -1), keepdims=True),
    lambda x: x[:, ::-2].mean((1, 2)),
    lambda x: x.sum(()),
    lambda x: x[:, :0].sum(1) + x[:1].max(0)[0],
    lambda x: x[:0].min(1),
    lambda x: x.var((0, 2, 3)) + x.std(ddof=1),
    lambda x: np.argmax(x, keepdims=True) + x.argmin(2) + x[:, :, :1].argmax(2),
    lambda x: (x > 3).any(1) ^ np.all(x, axis=1),
    lambda x: x[0, 0, 0, 0, ...].max() + x[0, 0, 0, 0, ...].argmax().astype("int8"),
]


@pytest.mark.parametrize("last", [False, True])
def test_calls_match_numpy(last):
    for number, call in enumerate(CALLS):
        x = channels_last(X) if last else X
        assert_matches(call(put(x)), call(x), 4, f"call {number}")


def test_calls_match_numpy_on_a_gpu(gpu):
    for call in CALLS[::4]:
        assert_matches(call(put(channels_last(X), gpu)), call(X), 4)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + x[..., :2],
        lambda x: x.sum((1, -3)),
        lambda x: x[:, :0].max(1),
        lambda x: x[:0].argmax(),
        lambda x: x.squeeze(0),
        lambda x: np.broadcast_to(x, (3, 4, 5)),
        lambda x: np.split(x, 2, 1),
        lambda x: np.stack([x, x[:1]]),
        lambda x: np.pad(x, -1),
        lambda x: np.pad(x, [(1, 1)] * 3),
        lambda x: np.pad(x[:0], 1, "edge"),
        lambda x: x.take([3], 1),
        lambda x: x.take(x.argmax(), 0) + x.take(x.argmax() - 99, 0),
        lambda x: x.take(x, 1),
        lambda x: operator.iadd(x.astype("int32"), 0.5),
        lambda x: operator.imul(x[0], x),
        lambda x: x + None,
    ],
)
def test_mistakes_raise_as_in_numpy(call):
    with pytest.raises((TypeError, ValueError, IndexError)):
        call(X)
    agrees(call, X)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (np.sort, "numpy.sort"),
        (np.arctan, "numpy.arctan"),
        (np.linalg.inv, "numpy.linalg.inv"),
        (np.add.reduce, "numpy.add.reduce"),
        (np.where, "numpy.where"),
        (lambda x: np.add(x, 1, where=True), "where="),
        (lambda x: np.sum(x, initial=1), "numpy.sum"),
        (lambda x: np.pad(x, 1, "median"), "median"),
        (lambda x: x.cumsum(), "cumsum"),
        (lambda x: x // 2, "floor_divide"),
        (lambda x: x[x > 0], "numpy.take"),
        (lambda x: operator.setitem(x, 0, 1), "assignment"),
        (lambda x: x.astype("int32") @ x.astype("int32").mT, "numpy.matmul"),
        (lambda x: np.exp(put(X.astype(np.complex64))), "numpy.exp"),
    ],
)
def test_what_is_missing_is_named(call, name):
    with pytest.raises(TypeError, match=name):
        call(put(X))


def test_arrays_stay_hashable_and_unequal_to_other_things():
    x = put(X)
    assert {x: 1}[x] == 1
    assert x not in (None, "x")
    assert (np.shape(x), np.ndim(x), np.size(x), np.result_type(x, 1)) == (X.shape, 4, 120, FLOAT32)


def test_in_place_operators_write_through_views(gpu):
    x, expected = put(X, gpu), X.copy()
    for array in (x, expected):
        part = array[:, ::-1, 1]
        part /= 2
        part **= 2
        part += array[:, :, 1]  # which overlaps it
    assert_matches(x, expected)


@pytest.mark.parametrize("order", [(3, 1, 0, 2), (1, 0, 2, 3), (0, 2, 3, 1)])
def test_results_follow_the_leading_operand(order):
    x = put(X).transpose(order)
    for y in (x[:1, :1] * np.exp(x), fc.activate(x, "relu"), np.pad(x, 0), x.astype("int32")):
        assert y.transpose(np.argsort(order)).strides == X.strides
    assert x.sum(order.index(2), keepdims=True).transpose(np.argsort(order))._layout.is_dense()


def test_views_copy_only_where_numpy_must():
    for view in (lambda x: x.swapaxes(0, 1), lambda x: x[:, :, ::2], lambda x: x[..., ::-1]):
        array, source = view(put(X)), view(X)
        for shape in ((-1, 5), (3, -1, 5), (2, 3, -1), (3, 2, 1, -1), (6, 2, -1)):
            assert_matches(array.reshape(shape), source.reshape(shape))
            shared = array.reshape(shape)._storage is array._storage
            assert shared == np.shares_memory(source.reshape(shape), X)


@pytest.mark.parametrize("shape", [(70001,), (300, 3), (90, 49), (5, 2100), (3, 70, 130)])
def test_long_expressions_over_tiles_blocks_and_tails(isa, shape):
    a, b = normal(*shape), normal(*shape[::-1], dtype=np.float64).T
    c, d = integers(*shape[:-1], 1).astype(np.int8), (integers(*shape) > 0)[..., ::-1]
    terms = Terms()
    x, y, z, mask = (terms.input(i, v.dtype) for i, v in enumerate((a, b, c, d)))
    product = terms.apply("multiply", x, terms.cast(z, FLOAT32))
    chosen = terms.apply("where", mask, terms.cast(product, b.dtype), y)
    total = terms.apply("add", terms.cast(chosen, FLOAT32), x)
    result = terms.apply("subtract", terms.activate(total, fc.Activation("relu")), total)
    got = evaluate.call((a, b, c, d), (terms.expression(result),))
    total = np.where(d, a * c, b).astype(np.float32) + a
    assert_matches(got, np.maximum(total, 0) - total)


def test_expressions_are_limited_and_can_be_read_from_a_call():
    terms = Terms()
    total = terms.input(0, FLOAT32)
    for index in range(1, MAX_INPUTS + 1):
        total = terms.apply("add", total, terms.input(index, FLOAT32))
    with pytest.raises(ValueError, match=f"{MAX_INPUTS} inputs"):
        evaluate.call([X] * (MAX_INPUTS + 1), (terms.expression(total),))
    expression = expression_of(
        pointwise._PAIR["add"], (FLOAT32, FLOAT32, None), ("add", "hardsigmoid")
    )
    assert [term.function for term in expression] == ["input", "input", "add", "hardsigmoid"]
    assert as_activation_term(expression[-1]) == fc.Activation("hardsigmoid")


def test_reductions(target):
    functions = "sum", "mean", "max", "argmin"
    shapes = [*numpy_cases.REDUCED_SHAPES, ((3, 9, 1030), 1)]
    numpy_cases.check_reductions(on_gpu(target), FLOAT32, functions, shapes)
    numpy_cases.check_reductions(on_gpu(target), np.dtype(np.int8), ("sum", "argmax"), shapes)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_reductions_of_every_type(dtype):
    functions = "sum", "mean", "max", "min", "argmax", "argmin"
    shapes = [((6, 49), 1), ((2, 1100, 7), 1), ((3, 9, 130), 1), ((3, 5, 6), (0, 2))]
    numpy_cases.check_reductions(NAME, dtype, functions, shapes)
    for function in (np.max, np.min, np.argmax, np.argmin):
        agrees(function, awkward(dtype))
        agrees(function, awkward(dtype)[:330].reshape(-1, 3), 0)


def test_long_sums_do_not_drift_or_depend_on_the_threads(gpu):
    x = np.full((300_000, 2), 0.1, np.float32)
    x[:, 1] = 1e4 + normal(300_000)
    wide, array, found = x.astype(float), put(x, gpu), set()
    for threads in (1, 3):
        with fc.options(threads=threads):
            found.add(to_host(array.sum(0)).tobytes())
    assert len(found) == 1
    assert_matches(array.sum(0), wide.sum(0).astype(np.float32), 2)
    assert_matches(array[:, 0].mean(), np.float32(0.1), 2)
    assert_matches(array[:, 1].var(), np.float32(wide[:, 1].var()), 16)
    assert_matches(put(np.full((64, 64), 100, np.float16), gpu).mean(), np.float16(100))


def test_long_float64_sums():
    assert_matches(put(np.full(10**6, 0.1)).sum(), math.fsum([0.1] * 10**6), 4)


def test_narrow_elements_at_odd_addresses(gpu):
    x = np.arange(23, dtype=np.int8)
    for call in (lambda x: x[1:].sum(), lambda x: x[3:].take([0, 7]), lambda x: x[:1:-1] + x[2:]):
        assert_matches(call(put(x, gpu)), call(x))


def test_take_and_its_adjoint(gpu):
    for dtype in ("float32", "int8", "complex64"):
        numpy_cases.check_take(gpu, np.dtype(dtype))


def test_a_fill_that_the_type_cannot_hold_is_refused_as_in_numpy(gpu):
    with pytest.raises(OverflowError, match="int32"):
        np.full_like(fc.asarray(np.ones(3, np.int32), device=gpu), 10**15)
