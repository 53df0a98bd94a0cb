"""Functions of vectors. Each gives NaN for NaN, and is within 1e-6 relative to its result."""

import itertools
import math
from collections.abc import Callable, Sequence

from pytreenet.kernels.llvm.values import Condition, Real, Vector, where

# ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH

# Adding this to a small float32 rounds it to an integer n, and leaves n + 127 in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127


def maximum(first: Real, second: Vector) -> Vector:
    """The larger value, in one instruction. If either is NaN it gives `second`."""
    return where(second < first, first, second)


def minimum(first: Real, second: Vector) -> Vector:
    """The smaller value, in one instruction. If either is NaN it gives `second`."""
    return where(second > first, first, second)


def relu(x: Vector) -> Vector:
    return maximum(0.0, x)


def sqrt(x: Vector) -> Vector:
    return x.intrinsic("sqrt")


def exp(x: Vector) -> Vector:
    """`2^n * e^r`, where `x = n ln 2 + r`. It is 0 below -87.7 and infinite above 88.3."""
    power, rest = _exp_parts(x)
    return power * (rest + 1.0)


def sigmoid(x: Vector) -> Vector:
    return 1.0 / (exp(-x) + 1.0)


def tanh(x: Vector) -> Vector:
    """`m / (m + 2)` with `m = e^(2x) - 1`, which is computed so that it is precise near zero."""
    power, rest = _exp_parts(minimum(20.0, x + x))
    less_one = power * rest + (power - 1.0)
    return less_one / (less_one + 2.0)


def across_lanes(combine: Callable[[Vector, Vector], Vector], x: Vector) -> Vector:
    """Reduce a vector's lanes by a commutative function, and give the result in every lane."""
    width = x.code.target.width
    distance = width // 2
    while distance:
        x = combine(x, x.shuffle([lane ^ distance for lane in range(width)]))
        distance //= 2
    return x


def sum_of_lanes(x: Vector) -> Vector:
    return across_lanes(Vector.__add__, x)


def sum_of_each(vectors: Sequence[Vector]) -> Vector:
    """A vector whose lane i is the sum of the lanes of `vectors[i]`.

    Each round adds neighbouring lanes, and so packs two vectors into one. With four lanes,
    `[a0 a1 a2 a3]` and `[b0 b1 b2 b3]` become `[a0+a1, a2+a3, b0+b1, b2+b3]`.
    """
    width = vectors[0].code.target.width
    even, odd = range(0, 2 * width, 2), range(1, 2 * width, 2)
    for _ in range(width.bit_length() - 1):
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[-1])
        vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in pairs]
    return vectors[0]


def has_nan(x: Vector) -> Condition:
    """Whether any lane is NaN, as one truth for a branch."""
    code = x.code
    function = f"llvm.vector.reduce.or.v{code.target.width}i1"
    return Condition(code, code.call("i1", function, (code.mask, x.is_nan().name)))


def total(terms: Sequence[Vector]) -> Vector:
    """Add vectors in pairs, so that the additions do not wait for each other."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return total(terms[:half]) + total(terms[half:])


def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """`2^n` and `e^r - 1`, for `x = n ln 2 + r`. The second is Taylor's series up to `r^6`."""
    code = x.code
    x = minimum(89.0, maximum(-88.0, x))  # 2^-127 gets the bits of 0, and 2^128 those of inf.
    rounded = x.intrinsic("fma", 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.intrinsic("fma", -_LN2_LOW, n.intrinsic("fma", -_LN2_HIGH, x))
    series = r * (1 / math.factorial(6)) + 1 / math.factorial(5)
    for order in (4, 3, 2, 1):
        series = series * r + 1 / math.factorial(order)
    bits = code.let(f"bitcast {code.vector} {rounded.name} to {code.integers}")
    bits = code.let(f"shl {code.integers} {bits}, splat (i32 23)")
    return Vector(code, code.let(f"bitcast {code.integers} {bits} to {code.vector}")), series * r
