"""Which kernels run convolution and its gradients."""

import math
from dataclasses import replace

from fastconv.cuda.planning import products, tma
from fastconv.cuda.planning.copy import add_transpose
from fastconv.cuda.planning.depthwise import has_small_groups, plan_depthwise
from fastconv.cuda.planning.gemm import Arithmetic, add_product, choose_arithmetic
from fastconv.cuda.planning.patches import choose_cut, plan_patches
from fastconv.cuda.planning.products import BLoads, CStores, Digit, Index, Product
from fastconv.cuda.planning.steps import NULL, Plan, Target, check_size
from fastconv.cuda.planning.tma_correlate import plan_correlation
from fastconv.cuda.planning.tma_gradient import plan_weight_gradient
from fastconv.cuda.planning.windows import add_fold
from fastconv.specs.conv import Conv, ConvForward, ConvInputGradient, ConvWeightGradient
from fastconv.specs.counting import ceil_div, round_up

FOLD_BYTES, MAX_FOLD_BYTES, MOST_FOLDS = 128 << 20, 1 << 30, 64

Pass = ConvForward | ConvInputGradient | ConvWeightGradient


def plan_conv(spec: Pass, target: Target) -> Plan:
    if spec.algorithm not in ("auto", "direct"):
        raise ValueError(
            f"algorithm={spec.algorithm!r} is not available on CUDA; use 'auto' or 'direct'"
        )
    check_size("the padded input", spec.batch, spec.channels, *(axis.padded for axis in spec.axes))
    check_size("twice the padded height", 2, spec.rows.padded)
    check_size("the output", *spec.output_shape)
    check_size("w", *spec.weight_shape)

    arithmetic = choose_arithmetic(target, spec.algorithm, spec.precision)
    if cut := choose_cut(spec, target, arithmetic):
        return plan_patches(spec, target, arithmetic, cut)
    # Small groups would leave a tensor-core tile nearly empty.
    if has_small_groups(spec):
        return plan_depthwise(spec, target)
    # So would an input gradient of very few channels.
    if isinstance(spec, ConvInputGradient) and folds(spec):
        return plan_folded(spec, target, arithmetic)
    # TMA feeds the tensor cores faster than threads do, where it can read the images.
    if not tma.suits(spec, target, arithmetic):
        return plan_implicit(spec, target, arithmetic)
    if isinstance(spec, ConvWeightGradient):
        return plan_weight_gradient(spec, target, arithmetic)
    return plan_correlation(spec, target, arithmetic)


def plan_implicit(spec: Pass, target: Target, arithmetic: Arithmetic) -> Plan:
    plan = Plan()
    if isinstance(spec, ConvWeightGradient):
        product = products.weight_gradient(spec, target)
        a, b = (0, 1) if products.swaps_operands(spec) else (1, 0)
        slots = a, b, NULL, 2 if spec.accumulate else NULL, 2
        few_rows = product.phases[0][0].length <= 128
        add_product(plan, target, arithmetic, product, slots, few_rows)
        return plan

    w = channels_last_weights(plan, spec)
    if isinstance(spec, ConvForward):
        product = products.forward(spec, target)
    else:
        product = products.input_gradient(spec, target)
    add_product(plan, target, arithmetic, product, (0, w, 2, 3, 4))
    return plan


def plan_folded(spec: ConvInputGradient, target: Target, arithmetic: Arithmetic) -> Plan:
    """A few images at a time, to bound the scratch, but enough that their fold fills the card."""
    plan = Plan()
    w = channels_last_weights(plan, spec)
    runs = min(ceil_div(spec.batch, max(FOLD_BYTES // window_bytes(spec), 1)), MOST_FOLDS)
    images = ceil_div(spec.batch, runs)
    scratch = plan.reserve(images * window_bytes(spec))
    for first in range(0, spec.batch, images):
        part = replace(spec, batch=min(images, spec.batch - first))
        product = window_gradients(part, target, first)
        add_product(plan, target, arithmetic, product, (0, w, NULL, NULL, scratch))
        steps = product.phases[0][0].inner.other, product.c_column
        add_fold(plan, part, steps, first, (scratch, 2, 3, 4))
    plan.name += ", folded"
    return plan


def channels_last_weights(plan: Plan, spec: Conv) -> int:
    """The slot of the weights in OHWI order, the one in which a stage reads whole cache lines."""
    filters, channels, *_ = spec.weight_shape
    if spec.weights_channels_last or channels == 1 or spec.taps == 1:
        return 1
    slot = plan.reserve(4 * math.prod(spec.weight_shape))
    add_transpose(plan, filters, channels, spec.taps, (1, slot))
    plan.packs_weights = True
    return slot


def window_pitch(spec: Conv) -> int:
    return round_up(math.prod(spec.weight_shape[1:]), 4)


def window_bytes(spec: Conv) -> int:
    """For one image."""
    return 4 * spec.rows.out * spec.cols.out * window_pitch(spec)


def folds(spec: Conv) -> bool:
    """Whether to compute each window's gradient and then add up the overlaps, which is col2im.

    A few channels fill too little of a tile; with the taps beside them they fill it.
    """
    nbytes = ceil_div(spec.batch, MOST_FOLDS) * window_bytes(spec)
    dense = spec.groups == spec.rows.dilation == spec.cols.dilation == 1 and not spec.planes
    return dense and spec.channels <= 4 and spec.filters >= 32 and nbytes <= MAX_FOLD_BYTES


def window_gradients(spec: Conv, target: Target, first_image: int) -> Product:
    """The product that gives every window's gradient, for the images from `first_image` on."""
    grad = products.dense_strides(spec.output_shape, spec.channels_last)
    columns, pitch = math.prod(spec.weight_shape[1:]), window_pitch(spec)
    count = spec.rows.out * spec.cols.out
    # Neighbouring samples of a signal want the same tap of neighbouring windows.
    by_tap = spec.rows.kernel == spec.cols.stride == 1
    step = 1 if by_tap else pitch
    m = Index(
        Digit(spec.batch, grad.outer, count * step),
        inner=Digit(count, grad.col, step),
        origin=(first_image * grad.outer, 0, 0, 0, 0),
    )
    return Product(
        phases=[(m, Index(Digit(spec.filters, grad.channel, columns)))],
        columns=columns,
        a_loads=products.loads_along_channels(spec, target, spec.filters),
        b_loads=BLoads.ALONG_N,
        c_stores=CStores.ALONG_M if by_tap else CStores.FOUR_N,
        b_column=1,
        c_column=m.length if by_tap else 1,
        c_size=m.length * pitch,
    )
