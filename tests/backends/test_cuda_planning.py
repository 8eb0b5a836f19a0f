"""The CUDA back end's pure rules."""

import itertools
import math
from dataclasses import replace

import numpy as np
import oracle
import pytest
from cuda_specs import A100, FLOAT32, H100, PASSES, RTX3090, T4, axis, conv, narrowed, steps
from targets import integers

from fastconv.cuda import planning
from fastconv.cuda.graph import dependencies
from fastconv.cuda.planning import products
from fastconv.cuda.planning.steps import MAX_GRID_ROWS, divisor
from fastconv.specs.conv import ConvForward, ConvInputGradient, ConvWeightGradient
from fastconv.specs.elementwise import Elementwise, filling
from fastconv.specs.fft import Fft
from fastconv.specs.norm import ChannelSum

# channels, filters, kernel, stride, groups
LAYERS = [
    (3, 64, 7, 2, 1),
    (16, 16, 3, 1, 1),
    (64, 256, 1, 1, 1),
    (256, 256, 3, 2, 1),
    (35, 77, 5, 3, 7),
    (64, 64, 5, 2, 8),
    (96, 96, 7, 1, 96),
    (32, 32, 3, 2, 32),
]


def places(index):
    """The offsets and the pixel for every value of an index, as the kernel works them out."""
    digits = np.indices([digit.size for digit in index[:4]]).reshape(4, -1)
    strides = np.array([(digit.a, digit.other, 0, 0) for digit in index[:4]])
    strides[1, 2], strides[2, 3] = index.rows.step, index.cols.step
    return (digits.T @ strides + index.origin[:4]).T


def multiply(product, a, b):
    """What kernels/gemm_problem.cuh defines, on flat operands."""
    c = np.full(product.c_size, np.nan)
    columns = np.arange(product.columns)
    for (m, k), group in itertools.product(product.phases, range(product.groups)):
        a_group, b_group, c_group = (group * stride for stride in product.group_strides)
        rows, terms = places(m)[:, :, None], places(k)[:, None, :]
        offsets, _, y, x = rows + terms
        height, width, *_ = product.image or (math.inf, math.inf)
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        left = np.zeros(offsets.shape)
        left[inside] = a[a_group + offsets[inside]]
        right = b[b_group + terms[1].T + columns * product.b_column]
        c[c_group + rows[1] + columns * product.c_column] = left @ right
    return c


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("channels", "filters", "groups"), [(64, 32, 1), (4, 6, 2)])
def test_products_describe_the_three_passes(channels, filters, groups, last):
    def flat(array, last=last):
        return (array.transpose(0, 2, 3, 1) if last else array).ravel()

    for kernel, stride, dilation, padding in itertools.product((1, 3), (1, 2, 4), (1, 2), (0, 3)):
        rows, cols = axis(7, kernel, stride, dilation, padding), axis(5, kernel, 1, 1, 0)
        fields = {"rows": rows, "cols": cols, "groups": groups, "channels_last": last}
        specs = [conv(kind, channels, filters, 1, **fields) for kind in PASSES]
        options = {"stride": (stride, 1), "dilation": (dilation, 1), "padding": (padding, 0)}
        x, w = integers(*specs[0].input_shape), integers(*specs[0].weight_shape)
        grad = integers(*specs[0].output_shape, seed=1)
        y = oracle.conv2d(x, w, groups=groups, **options)
        dx, dw, _ = oracle.conv2d_backward(grad, x, w, groups=groups, **options)

        equal = np.testing.assert_array_equal
        equal(multiply(products.forward(specs[0], H100), flat(x), flat(w, True)), flat(y))
        equal(
            multiply(products.input_gradient(specs[1], H100), flat(grad), flat(w, True)), flat(dx)
        )
        a, b = (grad, x) if products.swaps_operands(specs[2]) else (x, grad)
        equal(multiply(products.weight_gradient(specs[2], H100), flat(a), flat(b)), flat(dw, True))


@pytest.mark.parametrize("value", [1, 2, 3, 7, 49, 641, 65537, 2**30 + 1, 2**31 - 1])
def test_divisors_are_exact_below_two_to_the_31(value):
    _, magic, shift = divisor(value)
    top = (2**31 - 1) // value * value
    for n in (0, 1, value - 1, value, top - 1, top, 2**31 - 1):
        assert ((n * magic >> 32) + n) % 2**32 >> shift == n // value


@pytest.mark.parametrize("card", [T4, A100, RTX3090, H100], ids=lambda card: f"sm_{card.arch}")
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_sizes_change_no_program_and_launches_fit_the_card(card, precision):
    for kind, (*layer, groups) in itertools.product(PASSES, LAYERS):
        programs = set()
        for batch, size in ((1, 1), (1, 7), (3, 33), (64, 56), (70000, 2)):
            spec = conv(kind, *layer, groups=groups, batch=batch, size=size, precision=precision)
            planned = steps(narrowed(spec, card), card)
            programs.add(frozenset(step.program for step in planned))
            for step in planned:
                assert min(step.grid) >= 1
                assert step.grid[1] <= MAX_GRID_ROWS
                assert math.prod(step.block) <= 1024
                assert step.shared_bytes <= card.shared_bytes
        assert len(programs) == 1, (kind, layer)


@pytest.mark.parametrize(
    ("card", "fields", "arithmetic"),
    [
        (H100, {}, "wgmma split tf32"),
        (H100, {"precision": "tf32"}, "wgmma tf32"),
        (H100, {"algorithm": "direct", "precision": "tf32"}, "float32"),
        (A100, {}, "mma split tf32"),
        (H100._replace(arch=120), {}, "mma split tf32"),
        (T4, {"precision": "tf32"}, "float32"),
        (T4, {"precision": "fp16"}, "float32"),
        (H100, {"precision": "bf16"}, "wgmma bf16"),
        (A100, {"precision": "fp16"}, "mma fp16"),
        (RTX3090, {}, "float32"),
        (RTX3090, {"precision": "tf32"}, "mma tf32"),
    ],
)
def test_arithmetic_follows_the_card_and_the_options(card, fields, arithmetic):
    name = planning.plan(conv(ConvForward, 64, 64, 3, **fields), card).name
    assert name.split(", ")[1] == arithmetic


def test_only_sums_that_leave_the_card_idle_are_split():
    assert "splits" in planning.plan(conv(ConvWeightGradient, 64, 64, 3, batch=64), H100).name
    assert "splits" in planning.plan(conv(ConvForward, 512, 512, 3, batch=1, size=7), H100).name
    assert "splits" not in planning.plan(conv(ConvForward, 64, 64, 3, batch=512), H100).name


def test_patches_leave_an_input_gradient_whose_padding_outgrows_32_bits():
    def name(width):
        window = {"rows": axis(7, 7, padding=0), "cols": axis(width, 3)}
        return planning.plan(conv(ConvInputGradient, 1, 8, 1, batch=1, **window), H100).name

    assert "patches" in name(1000)
    assert "patches" not in name(45_000_000)


def test_misaligned_operands_get_no_wide_accesses():
    (step, *_) = steps(conv(ConvForward, 64, 64, 3), H100._replace(aligned=False))
    assert [dict(step.program.macros)[key] for key in ("A_LOADS", "B_LOADS", "C_STORES")] == [0] * 3


def test_images_that_fit_shared_memory_are_transformed_in_one_pass():
    def name(side, card):
        fields = {"inner": 1, "real": False, "inverse": False, "scale": 1.0, "dtype": FLOAT32}
        return planning.plan(Fft(batch=9, lengths=(side, side), **fields), card).name

    assert name(128, H100) == name(64, T4) == "single-pass fft"
    assert name(256, H100) == name(128, T4) == name(100, H100) == "cufft"


def test_what_cannot_run_is_refused_by_name():
    spec = conv(ConvInputGradient, 64, 64, 3)
    with pytest.raises(ValueError, match=r"padded input has 3,097,600,000 elements.*2\^31"):
        planning.plan(replace(spec, batch=100_000), H100)
    with pytest.raises(ValueError, match="winograd"):
        planning.plan(replace(spec, algorithm="winograd"), H100)
    with pytest.raises(TypeError, match="float32, got float64"):
        planning.plan(replace(spec, dtype=np.dtype(np.float64)), H100)
    sums = ChannelSum(batch=2**16, channels=2**8, pixels=2**7, dtype=FLOAT32, channels_last=True)
    with pytest.raises(ValueError, match="x has 2,147,483,648 elements"):
        planning.plan(sums, H100)


def test_pointwise_work_has_no_size_limit():
    spec = Elementwise(
        expression=filling(0, FLOAT32), shape=(2**33,), input_strides=(), y_strides=(1,)
    )
    (step,) = steps(spec, H100)
    assert step.grid[0] * step.block[0] * 8 == 2**33


def test_a_graph_orders_exactly_the_steps_that_share_memory():
    a, b, c, part_of_c = (0, 8), (8, 16), (16, 32), (24, 40)
    accesses = [
        (set(), {a}),
        ({a}, {b}),
        ({a}, {c}),  # beside the step before
        ({b, part_of_c}, set()),
        (set(), {a}),  # after both of its readers
        ({a}, {a}),
        ({a}, {b}),
    ]
    assert dependencies(accesses) == [[], [0], [0], [2, 1], [2, 1], [4], [5, 3]]
