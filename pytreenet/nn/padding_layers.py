"""The layers that call `pad`: one for each way of padding and each number of axes."""

import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import jax

from pytreenet._base import describe
from pytreenet.extend import Module
from pytreenet.nn.padding import pad

Padding = int | Sequence[int]


def _check_amounts(padding: Any, rank: int) -> tuple[int, ...]:
    """A layer's `padding` as `pad` takes it. One int stands for both ends of `rank` axes."""
    amounts = padding if isinstance(padding, Sequence) else (padding,) * (2 * rank)
    if not all(hasattr(n, "__index__") and not isinstance(n, bool) for n in amounts):
        raise TypeError(f"padding must be an int or a flat tuple of ints, not {padding!r}.")
    if len(amounts) % 2:
        raise ValueError(
            f"padding must be one int, or two amounts for each axis, last axis first: "
            f"{2 * rank} in all, not {padding!r}."
        )
    return tuple(int(n) for n in amounts)


class _Pad(Module):
    _rank: ClassVar[int]
    _mode: ClassVar[str]

    def __init__(self, padding: Padding) -> None:
        self.padding = _check_amounts(padding, self._rank)

    def forward(self, input: Any) -> jax.Array:
        return pad(input, self.padding, self._mode)


class _ConstantPad(Module):
    _rank: ClassVar[int]

    def __init__(self, padding: Padding, value: float) -> None:
        self.padding = _check_amounts(padding, self._rank)
        if not isinstance(value, numbers.Real):
            raise TypeError(f"value must be a Python number, not {describe(value)}.")
        # An int stays an int, because a float would round a large one.
        is_whole = isinstance(value, numbers.Integral)
        self.value: float = int(value) if is_whole else float(value)

    def forward(self, input: Any) -> jax.Array:
        return pad(input, self.padding, "constant", self.value)


class _ZeroPad(_ConstantPad):
    def __init__(self, padding: Padding) -> None:
        super().__init__(padding, 0.0)


class ConstantPad1d(_ConstantPad, init=False):
    """Pads both ends of a sequence with a constant.

        a b c  ->  v v | a b c | v

    The input is `(..., length)`, and the length grows by the two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right)`. A negative amount crops.
    - `value`: the constant `v`.

    >>> nn.ConstantPad1d((2, 1), 9)(jnp.array([[1, 2, 3]])).tolist()
    [[9, 9, 1, 2, 3, 9]]
    """

    _rank = 1


class ConstantPad2d(_ConstantPad, init=False):
    """Pads the edges of an image with a constant.

        a b c  ->  v v | a b c | v

    The input is `(..., height, width)`, and each of these axes grows by its two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right, top, bottom)`. A negative amount crops.
    - `value`: the constant `v`.

    >>> nn.ConstantPad2d((2, 1, 0, 1), 9)(jnp.ones((3, 4, 4))).shape
    (3, 5, 7)
    """

    _rank = 2


class ConstantPad3d(_ConstantPad, init=False):
    """Pads the faces of a volume with a constant.

        a b c  ->  v v | a b c | v

    The input is `(..., depth, height, width)`, and each of these axes grows by its two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right, top, bottom, front, back)`. A negative
      amount crops.
    - `value`: the constant `v`.

    >>> nn.ConstantPad3d(1, 9)(jnp.ones((3, 2, 3, 4))).shape
    (3, 4, 5, 6)
    """

    _rank = 3


class ZeroPad1d(_ZeroPad, ConstantPad1d, init=False):
    """Pads both ends of a sequence with zeros.

        a b c  ->  0 0 | a b c | 0

    The input is `(..., length)`, and the length grows by the two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right)`. A negative amount crops.

    >>> nn.ZeroPad1d((2, 1))(jnp.array([[1, 2, 3]])).tolist()
    [[0, 0, 1, 2, 3, 0]]
    """


class ZeroPad2d(_ZeroPad, ConstantPad2d, init=False):
    """Pads the edges of an image with zeros.

        a b c  ->  0 0 | a b c | 0

    The input is `(..., height, width)`, and each of these axes grows by its two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right, top, bottom)`. A negative amount crops.

    >>> nn.ZeroPad2d((2, 1, 0, 1))(jnp.ones((3, 4, 4))).shape
    (3, 5, 7)
    """


class ZeroPad3d(_ZeroPad, ConstantPad3d, init=False):
    """Pads the faces of a volume with zeros.

        a b c  ->  0 0 | a b c | 0

    The input is `(..., depth, height, width)`, and each of these axes grows by its two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right, top, bottom, front, back)`. A negative
      amount crops.

    >>> nn.ZeroPad3d(1)(jnp.ones((3, 2, 3, 4))).shape
    (3, 4, 5, 6)
    """


class ReflectionPad1d(_Pad, init=False):
    """Pads both ends of a sequence with its mirror image.

        a b c  ->  c b | a b c | b

    The input is `(..., length)`, and the length grows by the two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right)`. A negative amount crops. Each amount
      must be less than the size of its axis.

    >>> nn.ReflectionPad1d((2, 1))(jnp.array([[1, 2, 3]])).tolist()
    [[3, 2, 1, 2, 3, 2]]
    """

    _rank = 1
    _mode = "reflect"


class ReflectionPad2d(_Pad, init=False):
    """Pads the edges of an image with its mirror image.

        a b c  ->  c b | a b c | b

    The input is `(..., height, width)`, and each of these axes grows by its two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right, top, bottom)`. A negative amount crops.
      Each amount must be less than the size of its axis.

    >>> nn.ReflectionPad2d((2, 1, 0, 1))(jnp.ones((3, 4, 4))).shape
    (3, 5, 7)
    """

    _rank = 2
    _mode = "reflect"


class ReflectionPad3d(_Pad, init=False):
    """Pads the faces of a volume with its mirror image.

        a b c  ->  c b | a b c | b

    The input is `(..., depth, height, width)`, and each of these axes grows by its two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right, top, bottom, front, back)`. A negative
      amount crops. Each amount must be less than the size of its axis.

    >>> nn.ReflectionPad3d(1)(jnp.ones((3, 2, 3, 4))).shape
    (3, 4, 5, 6)
    """

    _rank = 3
    _mode = "reflect"


class ReplicationPad1d(_Pad, init=False):
    """Pads both ends of a sequence with copies of the outermost values.

        a b c  ->  a a | a b c | c

    The input is `(..., length)`, and the length grows by the two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right)`. A negative amount crops.

    >>> nn.ReplicationPad1d((2, 1))(jnp.array([[1, 2, 3]])).tolist()
    [[1, 1, 1, 2, 3, 3]]
    """

    _rank = 1
    _mode = "replicate"


class ReplicationPad2d(_Pad, init=False):
    """Pads the edges of an image with copies of the outermost values.

        a b c  ->  a a | a b c | c

    The input is `(..., height, width)`, and each of these axes grows by its two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right, top, bottom)`. A negative amount crops.

    >>> nn.ReplicationPad2d((2, 1, 0, 1))(jnp.ones((3, 4, 4))).shape
    (3, 5, 7)
    """

    _rank = 2
    _mode = "replicate"


class ReplicationPad3d(_Pad, init=False):
    """Pads the faces of a volume with copies of the outermost values.

        a b c  ->  a a | a b c | c

    The input is `(..., depth, height, width)`, and each of these axes grows by its two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right, top, bottom, front, back)`. A negative
      amount crops.

    >>> nn.ReplicationPad3d(1)(jnp.ones((3, 2, 3, 4))).shape
    (3, 4, 5, 6)
    """

    _rank = 3
    _mode = "replicate"


class CircularPad1d(_Pad, init=False):
    """Pads both ends of a sequence with values from the opposite side.

        a b c  ->  b c | a b c | a

    The input is `(..., length)`, and the length grows by the two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right)`. A negative amount crops. Each amount
      must be at most the size of its axis.

    >>> nn.CircularPad1d((2, 1))(jnp.array([[1, 2, 3]])).tolist()
    [[2, 3, 1, 2, 3, 1]]
    """

    _rank = 1
    _mode = "circular"


class CircularPad2d(_Pad, init=False):
    """Pads the edges of an image with values from the opposite side.

        a b c  ->  b c | a b c | a

    The input is `(..., height, width)`, and each of these axes grows by its two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right, top, bottom)`. A negative amount crops.
      Each amount must be at most the size of its axis.

    >>> nn.CircularPad2d((2, 1, 0, 1))(jnp.ones((3, 4, 4))).shape
    (3, 5, 7)
    """

    _rank = 2
    _mode = "circular"


class CircularPad3d(_Pad, init=False):
    """Pads the faces of a volume with values from the opposite side.

        a b c  ->  b c | a b c | a

    The input is `(..., depth, height, width)`, and each of these axes grows by its two amounts.

    Arguments:

    - `padding`: one int for every side, or `(left, right, top, bottom, front, back)`. A negative
      amount crops. Each amount must be at most the size of its axis.

    >>> nn.CircularPad3d(1)(jnp.ones((3, 2, 3, 4))).shape
    (3, 4, 5, 6)
    """

    _rank = 3
    _mode = "circular"
