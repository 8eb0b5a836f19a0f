"""NumPy's elementwise functions, with its result types (NEP 50), as expressions."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastconv.arrays.operators import IMPLEMENTATIONS, NumpyOperators, implements
from fastconv.arrays.tensor import Tensor
from fastconv.ops.copies import copy as _copy
from fastconv.ops.elementwise import elementwise_operation, plan_elementwise
from fastconv.runtime.builder import FLOAT32, ProgramBuilder
from fastconv.runtime.dispatch import Operation
from fastconv.specs.arguments import as_choice
from fastconv.specs.elementwise import BOOL, FUNCTIONS, Expression, Terms, as_key, is_supported

# An argument is None for the next array, or a scalar with the name of its type. "int" and "float"
# are Python's, which give way to an array's type.
Argument = tuple[Any, str] | None

_SCALARS = (int, float, np.bool_, np.integer, np.floating)
_WEAK = {"int": int, "float": float}
_COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}


def _with(terms: Terms, function: str, x: int, value: Any) -> int:
    return terms.apply(function, x, terms.constant(value, terms[x].dtype))


def _by_kind(**choices: str | None) -> Callable[..., int]:
    """The function for each kind of type, or else `other`. None changes nothing."""

    def compose(terms: Terms, *arguments: int) -> int:
        function = choices.get(terms[arguments[0]].dtype.kind, choices["other"])
        return arguments[0] if function is None else terms.apply(function, *arguments)

    return compose


def _logical(function: str) -> Callable[..., int]:
    return lambda t, a, b: t.apply(function, t.cast(a, BOOL), t.cast(b, BOOL))


def _magnitude(terms: Terms, x: int) -> int:
    return terms.apply("absolute", x if terms[x].dtype.kind == "f" else terms.cast(x, FLOAT32))


def _invert(terms: Terms, x: int) -> int:
    return _with(terms, "bitwise_xor", x, ~terms[x].dtype.type(0))


def _power(terms: Terms, x: int, exponent: int) -> int:
    known, dtype = terms[exponent], terms[x].dtype
    value = known.parameters[0] if known.function == "constant" else None
    if value is not None and value < 0 and dtype.kind != "f":
        raise ValueError(f"integers cannot be raised to a negative integer power, got {value}")
    if value == 1:
        return x
    if value == 0.5:
        return terms.apply("sqrt", x)
    if value == -1:
        return terms.apply("divide", terms.constant(1, dtype), x)
    if value in (2, 3):
        square = terms.apply("multiply", x, x)
        return square if value == 2 else terms.apply("multiply", square, x)
    return terms.apply("power", x, exponent)


# The ufuncs that are not simply the row of FUNCTIONS with their name.
_COMPOSED: dict[str, Callable[..., int]] = {
    "positive": lambda t, x: x,
    "conjugate": lambda t, x: x,
    "absolute": _by_kind(b=None, u=None, other="absolute"),
    "fabs": _by_kind(other="absolute"),
    "floor": _by_kind(f="floor", other=None),
    "ceil": _by_kind(f="ceil", other=None),
    "add": _by_kind(b="bitwise_or", other="add"),
    "multiply": _by_kind(b="bitwise_and", other="multiply"),
    "square": lambda t, x: t.apply("multiply", x, x),
    "reciprocal": lambda t, x: t.apply("divide", t.constant(1, t[x].dtype), x),
    "power": _power,
    "greater": lambda t, a, b: t.apply("less", b, a),
    "greater_equal": lambda t, a, b: t.apply("less_equal", b, a),
    "isnan": lambda t, x: t.apply("not_equal", x, x),
    "isinf": lambda t, x: _with(t, "equal", _magnitude(t, x), np.inf),
    "isfinite": lambda t, x: _with(t, "less", _magnitude(t, x), np.inf),
    "invert": _invert,
    "logical_not": lambda t, x: _with(t, "equal", x, 0),
    "logical_and": _logical("bitwise_and"),
    "logical_or": _logical("bitwise_or"),
    "logical_xor": _logical("bitwise_xor"),
}


def _compose(terms: Terms, function: str, arguments: Sequence[int]) -> int:
    if function in _COMPOSED:
        return _COMPOSED[function](terms, *arguments)
    return terms.apply(function, *arguments)


class _Arguments:
    """The arguments of one call, which become terms once their types are settled."""

    def __init__(self, dtypes: Sequence[Any], arguments: Sequence[Argument]) -> None:
        self.terms = Terms()
        self.values: list[Any] = [None if x is None else x[0] for x in arguments]
        inputs = iter(enumerate(dtypes))
        self._inputs = [None if x else self.terms.input(*next(inputs)) for x in arguments]
        self.types: list[Any] = [
            self.terms[made or 0].dtype if x is None else _WEAK.get(x[1]) or np.dtype(x[1])
            for x, made in zip(arguments, self._inputs, strict=True)
        ]

    def common(self, *places: int) -> np.dtype:
        return np.result_type(*(t() if isinstance(t := self.types[i], type) else t for i in places))

    def term(self, place: int, dtype: np.dtype) -> int:
        if (made := self._inputs[place]) is not None:
            return self.terms.cast(made, dtype)
        kind, value = self.types[place], self.values[place]
        return self.terms.constant(value if isinstance(kind, type) else kind.type(value), dtype)

    def beyond(self, place: int, dtype: np.dtype) -> int:
        """1 or -1 for a Python integer above or below all of an integer type, and else 0."""
        if self.types[place] is not int or dtype.kind not in "iu":
            return 0
        value, limits = self.values[place], np.iinfo(dtype)
        return int(value > limits.max) - int(value < limits.min)


def _resolve_ufunc(function: str, given: _Arguments) -> int:
    terms, ufunc = given.terms, getattr(np, "tanh" if function == "erf" else function)
    *types, _ = ufunc.resolve_dtypes((*given.types, None))
    beyond = [given.beyond(place, dtype) for place, dtype in enumerate(types)]
    # NumPy compares these with integers, and refuses other uses.
    if function in _COMPARISONS and any(beyond) and BOOL not in given.types:
        sides = [
            terms.constant(side * np.inf, FLOAT32) if side else given.term(place, FLOAT32)
            for place, side in enumerate(beyond)
        ]
        return _compose(terms, function, sides)
    arguments = [given.term(place, dtype) for place, dtype in enumerate(types)]
    if len(set(types)) == 1:
        return _compose(terms, function, arguments)
    # Only comparisons mix types: int64 and uint64, which no type holds both of.
    signed = [dtype.kind for dtype in types].index("i")
    negative = _with(terms, "less", arguments[signed], 0)
    if_negative = terms.constant(ufunc(signed, 1 - signed), BOOL)
    unsigned = [terms.cast(argument, types[1 - signed]) for argument in arguments]
    return terms.apply("where", negative, if_negative, _compose(terms, function, unsigned))


def _resolve_where(function: str, given: _Arguments) -> int:
    dtype = given.common(1, 2)
    return given.terms.apply("where", *map(given.term, range(3), (BOOL, dtype, dtype)))


def _resolve_clip(function: str, given: _Arguments) -> int:
    """`function` ends with the bounds that were given. A tie's whole gradient goes to x."""
    dtype = given.common(*range(len(given.types)))
    result = given.term(0, dtype)
    for place, bound in enumerate(function.split()[1:], 1):
        if given.beyond(place, dtype) != (-1 if bound == "min" else 1):
            row = "maximum" if bound == "min" else "minimum"
            result = given.terms.apply(row, result, given.term(place, dtype), parameters=(1.0,))
    return result


def _resolve_last(function: str, given: _Arguments) -> int:
    return given.term(-1, given.common(-1))


_RESOLVERS = {"where": _resolve_where, "clip": _resolve_clip}
_RESOLVERS |= dict.fromkeys(("astype", "full_like"), _resolve_last)


@functools.lru_cache(1024)  # a graph asks once for each pass
def _resolve(
    dtypes: tuple[Any, ...], function: str, arguments: tuple[Argument, ...], dtype: np.dtype | None
) -> Expression:
    """`dtype` is the type that the result is converted to, if any."""
    name = function.partition(" ")[0]
    for each in (*dtypes, dtype):
        if each is not None and not is_supported(each):
            raise TypeError(
                f"numpy.{name} takes bools, integers and floats of at most 64 bits here, got {each}"
            )
    given = _Arguments(dtypes, arguments)
    terms, result = given.terms, _RESOLVERS.get(name, _resolve_ufunc)(function, given)
    if dtype is None:
        return terms.expression(result)
    if name not in ("astype", "full_like") and not np.can_cast(
        terms[result].dtype, dtype, "same_kind"
    ):
        raise TypeError(f"numpy.{name} gives {terms[result].dtype}, which {dtype} cannot hold")
    return terms.expression(terms.cast(result, dtype.newbyteorder("=")))


def _plan(
    builder: ProgramBuilder,
    *arrays: Tensor | None,
    function: str,
    arguments: tuple[Argument, ...],
    dtype: np.dtype | None,
) -> Tensor:
    """`arrays` holds the inputs, and then `out` or None."""
    inputs, out = [x for x in arrays[:-1] if x], arrays[-1]
    expression = _resolve(tuple([x.dtype for x in inputs]), function, arguments, dtype)
    return plan_elementwise(
        builder, *inputs, expression=expression, out=out and replace(out, name="out")
    )


@functools.cache
def _operation(function: str) -> Operation:
    return elementwise_operation(function.partition(" ")[0], _plan, _resolve)


def _scalar(value: Any, operands: Sequence[Any]) -> Argument:
    if not isinstance(value, np.generic):
        kind = "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "float"
        return as_key(value), kind
    # On a GPU a scalar never widens float32, since the layers take nothing wider.
    for x in operands:
        if isinstance(x, NumpyOperators) and _is_float32_on_gpu(x):
            return as_key(value.item()), "float32"
    return as_key(value.item()), value.dtype.name


def _is_float32_on_gpu(x: Any) -> bool:
    return bool(x.dtype == FLOAT32 and x.device != "cpu")


def apply(function: str, *operands: Any, out: Any = None, dtype: np.dtype | None = None) -> Any:
    """One of NumPy's elementwise functions by its name, or "erf", of arrays and scalars."""
    arrays, arguments = [], []
    for x in operands:
        if x is None:
            raise TypeError(f"numpy.{function} takes arrays and numbers, got None")
        if isinstance(x, _SCALARS):
            arguments.append(_scalar(x, operands))
        else:
            arguments.append(None)
            arrays.append(x)
    settings = function, tuple(arguments), dtype if out is None else getattr(out, "dtype", None)
    return _operation(function).call((*arrays, out), settings)


def _compare(function: str, a: Any, b: Any, out: Any = None) -> Any:
    # NumPy turns a scalar of its own into a 0-D array when that stands left of a comparison.
    if type(a) is np.ndarray and a.ndim == 0 and getattr(b, "device", "cpu") != "cpu":
        a = a[()]
    return apply(function, a, b, out=out)


for _name in FUNCTIONS.keys() | _COMPOSED.keys():
    if isinstance(_ufunc := getattr(np, _name, None), np.ufunc):
        IMPLEMENTATIONS[_ufunc] = functools.partial(
            _compare if _name in _COMPARISONS else apply, _name
        )


@implements(np.where)
def _where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    if x is None or y is None:
        raise TypeError(
            "numpy.where needs all three arguments here, since no shape may depend on values"
        )
    return apply("where", condition, x, y)


@implements(np.clip)
def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    bounds = {"min": min if a_min is None else a_min, "max": max if a_max is None else a_max}
    given = {name: bound for name, bound in bounds.items() if bound is not None}
    return apply(" ".join(["clip", *given]), a, *given.values(), out=out)


@implements(np.astype)
def _astype(x: Any, dtype: Any, order: str = "K", *, copy: bool = True) -> Any:
    wanted = np.dtype(dtype).newbyteorder("=")
    if wanted != x.dtype:
        x, copy = apply("astype", x, dtype=wanted), False
    if as_choice("order", order, ("K", "C")) == "C":
        return _copy(x, channels_last=False)
    return x if not copy else apply("astype", x) if is_supported(wanted) else _copy(x)


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    wanted = np.dtype(a.dtype if dtype is None else dtype).newbyteorder("=")
    if not isinstance(fill_value, _SCALARS):
        raise TypeError("numpy.full_like takes a scalar here; use numpy.broadcast_to for an array")
    value = as_key(np.full((), fill_value, wanted).real.item())
    return _operation("full_like").call(
        (a, None), ("full_like", (None, (value, wanted.name)), wanted)
    )


@implements(np.zeros_like, np.empty_like)
def _zeros_like(a: Any, dtype: Any = None) -> Any:
    return _full_like(a, 0, dtype)


@implements(np.ones_like)
def _ones_like(a: Any, dtype: Any = None) -> Any:
    return _full_like(a, 1, dtype)


@implements(np.result_type)
def _result_type(*items: Any) -> np.dtype:
    return np.result_type(*(x.dtype if isinstance(x, NumpyOperators) else x for x in items))


IMPLEMENTATIONS[np.iscomplexobj] = lambda x: x.dtype.kind == "c"
IMPLEMENTATIONS[np.isrealobj] = lambda x: x.dtype.kind != "c"
