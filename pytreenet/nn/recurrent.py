"""RNN, LSTM and GRU, over a sequence and as single cells. They compute through `_recurrence`."""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, is_traced
from pytreenet.extend import (
    Module,
    as_array,
    check_choice,
    check_flag,
    check_int,
    check_number,
    declare_parameter,
)
from pytreenet.kernels import State
from pytreenet.nn._inputs import require_rank
from pytreenet.nn._parameters import uniform
from pytreenet.nn._recurrence import GATES, Weights, advance, unroll
from pytreenet.nn.dropout import dropout


def _rnn_mode(nonlinearity: str) -> str:
    return "RNN_" + check_choice(nonlinearity, "nonlinearity", ("tanh", "relu")).upper()


class _Recurrent(Module):
    """What the cells and the layers share: their weights and the shapes of their state."""

    def __init__(
        self, mode: str, input_size: int, hidden_size: int, bias: bool, proj_size: int = 0
    ) -> None:
        self.mode = mode
        self.input_size = check_int(input_size, "input_size")
        self.hidden_size = check_int(hidden_size, "hidden_size")
        self.bias = check_flag(bias, "bias")
        self.proj_size = check_int(proj_size, "proj_size", 0)
        if proj_size >= hidden_size:
            raise ValueError(
                f"proj_size must be below hidden_size, {hidden_size}, not {proj_size}."
            )

    def _declare(self, suffix: str, features: int, device: Any, dtype: Any) -> None:
        rows = GATES[self.mode] * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, features),
            "weight_hh": (rows, self.proj_size or self.hidden_size),
        }
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.proj_size:
            shapes["weight_hr"] = self.proj_size, self.hidden_size
        init = uniform(1 / math.sqrt(self.hidden_size))
        for name, shape in shapes.items():
            setattr(self, name + suffix, declare_parameter(shape, init, device, dtype))

    def _weights(self, suffix: str) -> Weights:
        names = ["weight_ih", "weight_hh"]
        names += ["bias_ih", "bias_hh"] * self.bias + ["weight_hr"] * bool(self.proj_size)
        arrays = {name: getattr(self, name + suffix) for name in names}
        for name, array in arrays.items():
            require_rank(array, 1 if name.startswith("bias") else 2, name + suffix)
        return Weights(**arrays)

    def _input(self, input: Any, *layouts: tuple[str, ...]) -> jax.Array:
        x = as_array(input)
        if x.shape[-1:] != (self.input_size,) or x.ndim - 1 not in map(len, layouts):
            shapes = [f"({', '.join([*axes, str(self.input_size)])})" for axes in layouts]
            raise ValueError(f"Expected an input of shape {' or '.join(shapes)}, got {x.shape}.")
        return x

    def _given_state(self, hx: Any, leading: tuple[int, ...]) -> State | None:
        if hx is None:
            return None
        if self.mode != "LSTM":
            if isinstance(hx, tuple):
                raise TypeError(f"hx must be one array, not {describe(hx)}. Pass h alone.")
            hx = (hx,)
        elif not isinstance(hx, tuple | list) or len(hx) != 2:
            raise TypeError(f"An LSTM's hx must be a pair (h, c), not {describe(hx)}.")
        state = tuple(as_array(part, "hx") for part in hx)
        sizes = self.proj_size or self.hidden_size, self.hidden_size
        for name, part, size in zip("hc", state, sizes, strict=False):
            if part.shape != (*leading, size):
                raise ValueError(
                    f"Expected a state {name} of shape {(*leading, size)}, got {part.shape}."
                )
        return state

    def _describe(self, **defaults: Any) -> str:
        changed = [f"{k}={getattr(self, k)}" for k, v in defaults.items() if getattr(self, k) != v]
        relu = ["nonlinearity=relu"] if self.mode == "RNN_RELU" else []
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed, *relu])


class _Cell(_Recurrent):
    weight_ih: jax.Array
    weight_hh: jax.Array
    bias_ih: jax.Array | None
    bias_hh: jax.Array | None

    def __init__(
        self, mode: str, input_size: int, hidden_size: int, bias: bool, device: Any, dtype: Any
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias)
        self._declare("", self.input_size, device, dtype)
        if not bias:
            self.bias_ih = self.bias_hh = None

    def forward(self, input: Any, hx: Any = None) -> Any:
        """The next state, from an input `(batch, input_size)` or `(input_size,)` and the last."""
        x = self._input(input, ("batch",), ())
        state, weights = self._given_state(hx, x.shape[:-1]), self._weights("")
        if x.ndim == 2:
            state = advance(self.mode, weights, x, state)
        else:
            state = state and tuple(part[None] for part in state)
            state = tuple(part[0] for part in advance(self.mode, weights, x[None], state))
        return state if self.mode == "LSTM" else state[0]

    def extra_repr(self) -> str:
        return self._describe(bias=True)


class RNNCell(_Cell):
    """One step of an `RNN`: `h = cell(x, h)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(_rnn_mode(nonlinearity), input_size, hidden_size, bias, device, dtype)

    @property
    def nonlinearity(self) -> str:
        return self.mode.removeprefix("RNN_").lower()


class LSTMCell(_Cell):
    """One step of an `LSTM`: `h, c = cell(x, (h, c))`.

    >>> h, c = nn.LSTMCell(3, 5).init(0)(jnp.ones((2, 3)))
    >>> h.shape, c.shape
    ((2, 5), (2, 5))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__("LSTM", input_size, hidden_size, bias, device, dtype)


class GRUCell(_Cell):
    """One step of a `GRU`: `h = cell(x, h)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__("GRU", input_size, hidden_size, bias, device, dtype)


class _Stack(_Recurrent):
    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        proj_size: int,
        device: Any,
        dtype: Any,
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias, proj_size)
        self.num_layers = check_int(num_layers, "num_layers")
        self.batch_first = check_flag(batch_first, "batch_first")
        self.dropout = check_number(dropout, "dropout", 0, 1)
        self.bidirectional = check_flag(bidirectional, "bidirectional")
        if dropout and num_layers == 1:
            warnings.warn(
                f"dropout={dropout} acts between layers, so with num_layers=1 it does nothing. "
                "Put an nn.Dropout after the layer.",
                stacklevel=4,
            )
        features = self.input_size
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._declare(suffix, features, device, dtype)
            features = (1 + self.bidirectional) * (self.proj_size or self.hidden_size)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def forward(self, input: Any, hx: Any = None, lengths: Any = None) -> tuple[jax.Array, Any]:
        """The last layer's output at each step, and every layer's final state.

        `input` is `(time, batch, input_size)`, with the first two swapped if `batch_first`, or one
        sequence `(time, input_size)`. A state is `(layers * directions, batch, size)` either way,
        less the batch axis for one sequence; `hx` is the initial one, zeros by default.

        `lengths` gives each sequence's number of steps. The padding beyond it is never read and
        its output is zero; the final state is taken there and the reverse direction starts there.
        A length outside 1 to `time` raises, or gives NaN where it is traced.
        """
        axes = ("batch", "time") if self.batch_first else ("time", "batch")
        x = self._input(input, axes, ("time",))
        batched = x.ndim == 3
        x = x.swapaxes(0, 1) if batched and self.batch_first else x
        if len(x) == 0:
            raise ValueError("Expected a sequence of at least one step, got an empty one.")
        batch = x.shape[1:-1]
        state = self._given_state(hx, (self.num_layers * (1 + self.bidirectional), *batch))
        if not batched:
            x, state = x[:, None], state and tuple(part[:, None] for part in state)
        running = None
        if lengths is not None:
            x, running = _cut(x, _lengths(lengths, batch, len(x)))

        x, state = self._run(x, state, running)
        if not batched:
            x, state = x[:, 0], tuple(part[:, 0] for part in state)
        elif self.batch_first:
            x = x.swapaxes(0, 1)
        return x, state if self.mode == "LSTM" else state[0]

    def _run(
        self, x: jax.Array, initial: State | None, running: jax.Array | None
    ) -> tuple[jax.Array, State]:
        finals: list[State] = []
        for layer in range(self.num_layers):
            if layer and self.training and self.dropout:
                x = dropout(x, self.dropout, rng=self.next_key())
            outputs = []
            for reverse, suffix in enumerate(self._suffixes(layer)):
                state = initial and tuple(part[len(finals)] for part in initial)
                weights = self._weights(suffix)
                output, state = unroll(self.mode, weights, x, state, running, bool(reverse))
                outputs.append(output)
                finals.append(state)
            x = jnp.concatenate(outputs, -1)
        return x, tuple(jnp.stack(parts) for parts in zip(*finals, strict=True))

    def extra_repr(self) -> str:
        return self._describe(
            proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False
        )


def _lengths(given: Any, batch: tuple[int, ...], steps: int) -> jax.Array:
    lengths = as_array(given, "lengths")
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"lengths must be integers, not {describe(lengths)}. Use astype(int).")
    if lengths.shape != batch:
        raise ValueError(f"Expected lengths of shape {batch}, one a sequence, got {lengths.shape}.")
    if not any(map(is_traced, jax.tree.leaves(given))):
        seen = np.asarray(given).astype(np.int64)
        if (bad := seen[(seen < 1) | (seen > steps)]).size:
            raise ValueError(f"Each length must be from 1 to the input's {steps}, not {bad[0]}.")
    return lengths.astype(int).reshape(1, -1, 1)


def _cut(x: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` with its padding cleared, and where it runs. A bad length runs throughout, on NaN."""
    bad = (lengths < 1) | (lengths > len(x))
    running = jnp.arange(len(x))[:, None, None] < lengths
    return jnp.where(bad, jnp.nan, jnp.where(running, x, 0)), running | bad


class RNN(_Stack):
    """Elman's network: `h = tanh(W_ih x + b_ih + W_hh h + b_hh)`, or the same with ReLU.

    Every parameter starts uniform within `1 / sqrt(hidden_size)`. A call gives `output, h_n`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        super().__init__(_rnn_mode(nonlinearity), input_size, hidden_size, *options)

    @property
    def nonlinearity(self) -> str:
        return self.mode.removeprefix("RNN_").lower()


class LSTM(_Stack):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997). A call gives `output, (h_n, c_n)`.

        i, f, g, o = split(W_ih x + b_ih + W_hh h + b_hh)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c), times W_hr if there is a proj_size

    Every parameter starts uniform within `1 / sqrt(hidden_size)`.

    >>> lstm = nn.LSTM(3, 5, num_layers=2, batch_first=True).init(0)
    >>> output, (h, c) = lstm(jnp.ones((4, 7, 3)), lengths=[7, 2, 5, 1])
    >>> output.shape, h.shape
    ((4, 7, 5), (2, 4, 5))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional, proj_size, device, dtype
        super().__init__("LSTM", input_size, hidden_size, *options)


class GRU(_Stack):
    """Gated recurrent units (Cho et al., 2014). A call gives `output, h_n`.

        x_r, x_z, x_n = split(W_ih x + b_ih)
        h_r, h_z, h_n = split(W_hh h + b_hh)
        z = sigmoid(x_z + h_z)
        h = z * h + (1 - z) * tanh(x_n + sigmoid(x_r + h_r) * h_n)

    Every parameter starts uniform within `1 / sqrt(hidden_size)`.

    >>> output, h = nn.GRU(3, 5, bidirectional=True).init(0)(jnp.ones((7, 4, 3)))
    >>> output.shape, h.shape
    ((7, 4, 10), (2, 4, 5))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        super().__init__("GRU", input_size, hidden_size, *options)
