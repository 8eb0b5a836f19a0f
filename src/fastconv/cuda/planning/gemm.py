"""A product's tiles, splits and launches, and its general form, kernels/gemm.cu."""

import heapq
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from fastconv.cuda.planning.products import DEPTH, Index, Product
from fastconv.cuda.planning.steps import (
    C_TYPES,
    NULL,
    Maps,
    Plan,
    Program,
    Target,
    divisor,
    program,
)
from fastconv.specs.activation import Activation
from fastconv.specs.counting import ceil_div, power_of_two_from
from fastconv.specs.narrow import NARROW_PRECISIONS

STAGING_WARPS = 4
BUFFERS = 3
# A float32 sum drifts over more terms than this, so longer ones are split where memory allows.
LONGEST_SPAN = 8192
MAX_SPLIT_BYTES = 256 << 20
START_CYCLES = 4000  # from a block's launch to its first product
# How many phases of a strided input gradient may share the card, so that fewer blocks start.
SHARINGS = (1, 2, 4, 8)


class Engine(IntEnum):
    PLAIN = 0  # float32 multiply-adds
    WARP = 1  # mma.sync
    WARPGROUP = 2  # wgmma


class Tile(NamedTuple):
    width: int
    warps: int  # of 16 rows each
    blocks: int = 1  # that a multiprocessor's registers hold

    @property
    def rows(self) -> int:
        return 16 * self.warps


class Arithmetic(NamedTuple):
    engine: Engine
    precision: str  # of the products' inputs

    @property
    def split(self) -> bool:
        return self.engine != Engine.PLAIN and self.precision == "float32"

    @property
    def itemsize(self) -> int:
        """The bytes of a value that the products read."""
        return 2 if self.precision in NARROW_PRECISIONS else 4

    def steps(self, depth: int) -> int:
        """The tensor-core products in a stage of `depth` terms."""
        return depth * self.itemsize // 32

    def row_bytes(self, depth: int) -> int:
        """What a column of b takes of shared memory, in such a stage."""
        return power_of_two_from(2 * depth) if self.itemsize == 2 else 128

    @property
    def planes(self) -> int:
        """The copies of b that are staged."""
        return 2 if self.split else 1

    @property
    def name(self) -> str:
        if self.engine == Engine.PLAIN:
            return "float32"
        unit = "wgmma" if self.engine == Engine.WARPGROUP else "mma"
        return f"{unit} {'split tf32' if self.split else self.precision}"


class GemmKernel(NamedTuple):
    """A program and its tiles, which follow from a layer's channels, never from its batch."""

    name: str
    code: Program
    arithmetic: Arithmetic
    tiles: list[Tile]


class Tiling(NamedTuple):
    tile: Tile
    splits: int  # split-K: spans of k that are summed apart, to fill the card
    span: int
    blocks: int  # for each phase


def choose_arithmetic(target: Target, algorithm: str, precision: str) -> Arithmetic:
    # Split TF32 costs two TF32 products, so it needs tensor cores of twice the float32 rate.
    if algorithm == "direct" or target.arch < 80 or (target.slow_tf32 and precision == "float32"):
        return Arithmetic(Engine.PLAIN, "float32")
    engine = Engine.WARPGROUP if target.arch == 90 else Engine.WARP  # wgmma is Hopper's alone
    return Arithmetic(engine, precision)


def tile_width(columns: int) -> int:
    return min(max(power_of_two_from(columns), 8), 128)


def tile_count(product: Product, m: Index, tile: Tile) -> int:
    matrices = product.groups * product.batch.length
    return matrices * ceil_div(m.length, tile.rows) * ceil_div(product.columns, tile.width)


def choose_tiling(
    target: Target, product: Product, tiles: list[Tile], grain: int, cycles: Callable[[Tile], float]
) -> Tiling:
    """The quickest by a rough count, given a tile's `cycles` for every `grain` values of k."""
    _, k = product.phases[0]
    grains = max(ceil_div(k.length, grain), 1)
    most = min(grains, MAX_SPLIT_BYTES // (4 * product.c_size)) if len(product.phases) == 1 else 1
    least = max(min(ceil_div(k.length, LONGEST_SPAN), most), 1)

    def estimate(tiling: Tiling) -> float:
        tile, splits, span, blocks = tiling
        write = 400 + tile.warps * tile.width * 2
        # A phase's blocks start as soon as those of an earlier one have left.
        ends = [0.0] * min(target.processors * tile.blocks // blocks, len(product.phases))
        for m, k in product.phases:
            turns = ceil_div(tile_count(product, m, tile) * splits, blocks)
            each = min(span, k.length) / grain * cycles(tile) + write
            heapq.heapreplace(ends, ends[0] + START_CYCLES + turns * each)
        if splits == 1:
            return max(ends)
        return max(ends) + START_CYCLES + (splits + 1) * product.c_size / (3 * target.processors)

    options = []
    sharings = [n for n in SHARINGS if n <= min(len(product.phases), product.phases_per_launch)]
    for tile in tiles:
        slots = target.processors * tile.blocks
        count = max(tile_count(product, m, tile) for m, _ in product.phases)
        filling = (waves * slots // count for waves in range(1, 9))
        for wanted in dict.fromkeys(max(min(n, most), least) for n in (least, *filling)):
            each = ceil_div(grains, wanted)
            splits = ceil_div(grains, each)
            for blocks in {min(count * splits, max(slots // n, 1)) for n in sharings}:
                options.append(Tiling(tile, splits, each * grain, blocks))
    return min(options, key=estimate)


def slab_bytes(tile: Tile) -> int:
    """The shared memory that the epilogue passes results through."""
    return 4 * tile.rows * (min(tile.width, 32) + 8)


def gemm_program(
    source: str,
    arithmetic: Arithmetic,
    product: Product,
    tiles: list[Tile],
    types: dict[str, str],
    depth: int = DEPTH,
    **macros: int,
) -> Program:
    return program(
        source,
        product.activation,
        engine=arithmetic.engine,
        split=arithmetic.split,
        type_product=C_TYPES[arithmetic.precision],
        steps=arithmetic.steps(depth),
        a_loads=product.a_loads,
        c_stores=product.c_stores,
        padded=product.image is not None,
        volume=product.volume,
        tiles="".join(f"TILE({tile.width},{tile.warps})" for tile in tiles),
        **types,
        **macros,
    )


def add_tiles(
    plan: Plan,
    target: Target,
    kernel: GemmKernel,
    product: Product,
    tiling: Tiling,
    operands: tuple[int, int, int, int, int],
    *,
    shared_bytes: int,
    more_reads: tuple[int, ...] = (),
    more_fields: tuple = (),
    maps: Maps = (),
) -> None:
    """Add the launches for a product on the slots (a, b, bias, residual, c)."""
    a, b, bias, residual, c = operands
    tile, splits, span, blocks = tiling
    plan.name = f"{kernel.name} {tile.rows}x{tile.width}, {kernel.arithmetic.name}"
    parts = plan.reserve(4 * splits * product.c_size) if splits > 1 else c
    most = product.phases_per_launch
    for first in range(0, len(product.phases), most):
        chosen = product.phases[first : first + most]
        counts = [tile_count(product, m, tile) * splits for m, _ in chosen]
        phases = [
            (m.fields(), k.fields(), divisor(ceil_div(m.length, tile.rows)), count)
            for (m, k), count in zip(chosen, counts, strict=True)
        ]
        plan.launch(
            kernel.code,
            f"gemm_{tile.width}x{tile.warps}",
            grid=(min(max(counts), blocks), len(phases)),
            block=32 * (tile.warps + STAGING_WARPS),
            shared_bytes=shared_bytes,
            reads=(a, b, *((NULL, NULL) if splits > 1 else (bias, residual)), *more_reads),
            writes=(parts,),
            parameters=(
                (phases * most)[:most],
                product.batch.fields(),
                map(divisor, (ceil_div(product.columns, tile.width), product.groups, splits)),
                (product.columns, span, product.image or (0, 0, 0), product.group_strides),
                (product.b_column, product.c_column),
                (product.c_size // product.batch.length, product.c_size),
                None if splits > 1 else product.activation,
                more_fields,
            ),
            maps=maps,
        )
    if splits > 1:
        plan.name += f", {splits} splits"
        channels = product.c_column, product.columns * product.groups
        slots = parts, bias, residual, c
        add_splits(
            plan, target, kernel.code, product.c_size, splits, slots, channels, product.activation
        )


def candidate_tiles(arithmetic: Arithmetic, columns: int, few_rows: bool) -> list[Tile]:
    width = tile_width(columns)
    if arithmetic.engine != Engine.WARPGROUP:
        return [Tile(min(width, 64), 8)]
    if width <= 32:
        return [Tile(width, 4, 3) if few_rows else Tile(width, 16)]
    return [Tile(64, 12)] if width == 64 else [Tile(128, 8), Tile(64, 12)]


def add_product(
    plan: Plan,
    target: Target,
    arithmetic: Arithmetic,
    product: Product,
    operands: tuple[int, int, int, int, int],
    few_rows: bool = False,
) -> None:
    """Add a product of any strides. With `few_rows`, m is at most 128 whatever the batch."""
    tiles = candidate_tiles(arithmetic, product.columns, few_rows)
    a, b, _, residual, c = operands
    types = target.types(a=a, b=b, residual=residual, c=c)
    code = gemm_program(
        "gemm.cu",
        arithmetic,
        product,
        tiles,
        types,
        b_loads=product.b_loads,
        blocks=tiles[0].blocks,
    )
    kernel = GemmKernel("implicit gemm", code, arithmetic, tiles)

    def cycles(tile: Tile) -> float:
        return tile.warps * (50 + tile.width * (1.0 if arithmetic.split else 0.6))

    tiling = choose_tiling(target, product, tiles, DEPTH, cycles)
    ring = BUFFERS * arithmetic.planes * tiling.tile.width * arithmetic.row_bytes(DEPTH)
    nbytes = ring + slab_bytes(tiling.tile)
    add_tiles(plan, target, kernel, product, tiling, operands, shared_bytes=nbytes)


def add_splits(
    plan: Plan,
    target: Target,
    code: Program,
    size: int,
    splits: int,
    operands: tuple[int, int, int, int],
    channels: tuple[int, int] = (1, 1),
    activation: Activation | None = None,
) -> None:
    """Add the sum of partial results, on the slots (parts, bias, residual, y).

    `channels` is the stride in y of the bias's axis, and its length.
    """
    pack = target.pack(size)
    depth = min(power_of_two_from(ceil_div(splits, 8)), 32)
    plan.launch(
        code,
        f"sum_splits{pack}",
        grid=ceil_div(size // pack, 256 // depth),
        block=(256 // depth, depth),
        shared_bytes=256 * 4 * pack,
        reads=operands[:3],
        writes=operands[3:],
        parameters=(size, splits, map(divisor, channels), activation),
    )
