"""RNN, LSTM and GRU, over a sequence and as single cells. They compute through `_recurrence`."""

import math
import warnings
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, is_traced, nan_where
from pytreenet.extend import (
    Module,
    as_array,
    check_choice,
    check_flag,
    check_int,
    check_number,
    declare_parameter,
    note_sequences,
)
from pytreenet.kernels import State
from pytreenet.nn._arguments import changed_options
from pytreenet.nn._inputs import require_rank
from pytreenet.nn._parameters import uniform
from pytreenet.nn._recurrence import GATE_COUNTS, Weights, run_cell, run_sequence
from pytreenet.nn.dropout import drop, rate_of


def _rnn_mode(nonlinearity: str) -> str:
    return "RNN_" + check_choice(nonlinearity, "nonlinearity", ("tanh", "relu")).upper()


class _Recurrent(Module):
    """What the cells and the layers share: their weights and the shapes of their state."""

    __weight_axes__: ClassVar = {"weight_*": (1, 0)}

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

    def _declare_weights(self, suffix: str, features: int, device: Any, dtype: Any) -> None:
        """Declare the weights of one direction of one layer, with a suffix such as "_l0"."""
        rows = GATE_COUNTS[self.mode] * self.hidden_size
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

    def _get_weights(self, suffix: str) -> Weights:
        names = ["weight_ih", "weight_hh"]
        if self.bias:
            names += ["bias_ih", "bias_hh"]
        if self.proj_size:
            names.append("weight_hr")
        arrays = {name: getattr(self, name + suffix) for name in names}
        for name, array in arrays.items():
            require_rank(array, 1 if name.startswith("bias") else 2, name + suffix)
        return Weights(**arrays)

    def _check_input(self, input: Any, *layouts: tuple[str, ...]) -> jax.Array:
        """Return the input as an array. Each layout names the axes before the features."""
        x = as_array(input)
        ranks = [len(axes) + 1 for axes in layouts]
        if x.shape[-1:] != (self.input_size,) or x.ndim not in ranks:
            shapes = [", ".join([*axes, str(self.input_size)]) for axes in layouts]
            expected = " or ".join(f"({shape})" for shape in shapes)
            raise ValueError(f"Expected an input of shape {expected}, got {x.shape}.")
        return x

    def _check_state(self, hx: Any, leading: tuple[int, ...]) -> State | None:
        """Return `hx` as `(h,)`, or as `(h, c)` for an LSTM. None stays None."""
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
        for name, part, size in zip(("h", "c"), state, sizes, strict=False):
            if part.shape != (*leading, size):
                raise ValueError(
                    f"Expected a state {name} of shape {(*leading, size)}, got {part.shape}."
                )
        return state

    def _describe_options(self, **defaults: Any) -> str:
        shown = [str(self.input_size), str(self.hidden_size), *changed_options(self, **defaults)]
        if self.mode == "RNN_RELU":
            shown.append("nonlinearity=relu")
        return ", ".join(shown)


class _Cell(_Recurrent):
    weight_ih: jax.Array
    weight_hh: jax.Array
    bias_ih: jax.Array | None
    bias_hh: jax.Array | None

    def __init__(
        self, mode: str, input_size: int, hidden_size: int, bias: bool, device: Any, dtype: Any
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias)
        self._declare_weights("", self.input_size, device, dtype)
        if not bias:
            self.bias_ih = self.bias_hh = None

    def forward(self, input: Any, hx: Any = None) -> Any:
        """Return the next state. `input` is `(batch, input_size)` or `(input_size,)`.

        `hx` is the previous state, which is zeros by default.
        """
        x = self._check_input(input, ("batch",), ())
        state = self._check_state(hx, x.shape[:-1])
        weights = self._get_weights("")
        if x.ndim == 2:
            state = run_cell(self.mode, weights, x, state)
        else:  # A single example runs as a batch of one.
            if state is not None:
                state = tuple(part[None] for part in state)
            state = run_cell(self.mode, weights, x[None], state)
            state = tuple(part[0] for part in state)
        return state if self.mode == "LSTM" else state[0]

    def extra_repr(self) -> str:
        return self._describe_options(bias=True)


class RNNCell(_Cell):
    """Computes one step of an `RNN`.

        h = nonlinearity(W_ih x + b_ih + W_hh h + b_hh)

    Call it as `h = cell(x, h)`. `x` is `(batch, input_size)` and `h` is `(batch, hidden_size)`, or
    all come without the batch axis. A state that is left out is zeros. Every parameter starts
    uniform within `1 / sqrt(hidden_size)` of zero.

    Arguments:

    - `input_size`: the number of features in `x`.
    - `hidden_size`: the number of features in the state.
    - `bias`: whether the layer has the biases `b_ih` and `b_hh`.
    - `nonlinearity`: "tanh" or "relu".
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.

    >>> cell = nn.RNNCell(3, 4).init(0)
    >>> cell(jnp.ones((2, 3)), jnp.zeros((2, 4))).shape
    (2, 4)
    """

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
    """Computes one step of an `LSTM`.

        i, f, g, o = split(W_ih x + b_ih + W_hh h + b_hh)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    Call it as `h, c = cell(x, (h, c))`. `x` is `(batch, input_size)` and `h` and `c` are
    `(batch, hidden_size)`, or all come without the batch axis. A state that is left out is zeros.
    Every parameter starts uniform within `1 / sqrt(hidden_size)` of zero.

    Arguments:

    - `input_size`: the number of features in `x`.
    - `hidden_size`: the number of features in the state.
    - `bias`: whether the layer has the biases `b_ih` and `b_hh`.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.

    >>> h, c = nn.LSTMCell(3, 4).init(0)(jnp.ones((2, 3)))
    >>> h.shape, c.shape
    ((2, 4), (2, 4))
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
    """Computes one step of a `GRU`.

        x_r, x_z, x_n = split(W_ih x + b_ih)
        h_r, h_z, h_n = split(W_hh h + b_hh)
        z = sigmoid(x_z + h_z)
        h = z * h + (1 - z) * tanh(x_n + sigmoid(x_r + h_r) * h_n)

    Call it as `h = cell(x, h)`. `x` is `(batch, input_size)` and `h` is `(batch, hidden_size)`, or
    all come without the batch axis. A state that is left out is zeros. Every parameter starts
    uniform within `1 / sqrt(hidden_size)` of zero.

    Arguments:

    - `input_size`: the number of features in `x`.
    - `hidden_size`: the number of features in the state.
    - `bias`: whether the layer has the biases `b_ih` and `b_hh`.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.

    >>> cell = nn.GRUCell(3, 4).init(0)
    >>> cell(jnp.ones(3)).shape, cell.weight_ih.shape  # The three gates are stacked.
    ((4,), (12, 3))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__("GRU", input_size, hidden_size, bias, device, dtype)


class _SequenceLayer(_Recurrent):
    """The base of RNN, LSTM and GRU: one or more layers that run over a whole sequence."""

    __may_differ__: ClassVar = ("dropout",)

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
                self._declare_weights(suffix, features, device, dtype)
            features = self._num_directions() * (self.proj_size or self.hidden_size)

    def _num_directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _suffixes(self, layer: int) -> list[str]:
        """The suffix of a layer's parameter names for each direction, the forward one first."""
        if self.bidirectional:
            return [f"_l{layer}", f"_l{layer}_reverse"]
        return [f"_l{layer}"]

    def forward(self, input: Any, hx: Any = None, lengths: Any = None) -> tuple[jax.Array, Any]:
        """Return the last layer's output at each step, and every layer's final state.

        `input` is `(time, batch, input_size)`, or `(batch, time, input_size)` with `batch_first`. A
        state is `(layers * directions, batch, size)` in both cases. For a single sequence, leave
        the batch axis out of both. `hx` is the initial state, which is zeros by default.

        `lengths` gives each sequence's number of steps. The padding after a sequence is never read,
        and the output there is zero. The final state is taken at the last real step, where the
        reverse direction starts. A length outside 1 to `time` raises an error, or gives NaN if the
        lengths are traced.
        """
        axes = ("batch", "time") if self.batch_first else ("time", "batch")
        x = self._check_input(input, axes, ("time",))
        batched = x.ndim == 3
        x = x.swapaxes(0, 1) if batched and self.batch_first else x
        if x.shape[0] == 0:
            raise ValueError("Expected a sequence of at least one step, got an empty one.")
        batch = x.shape[1:-1]
        if batched:
            note_sequences(type(self).__name__, x.shape[0], batch[0], has_state=hx is not None)
        state = self._check_state(hx, (self.num_layers * self._num_directions(), *batch))
        if not batched:
            x = x[:, None]
            if state is not None:
                state = tuple(part[:, None] for part in state)
        running = None
        if lengths is not None:
            x, running = _mask_padding(x, _check_lengths(lengths, batch, x.shape[0]))

        x, state = self._run_layers(x, state, running)
        if not batched:
            x, state = x[:, 0], tuple(part[:, 0] for part in state)
        elif self.batch_first:
            x = x.swapaxes(0, 1)
        return x, (state if self.mode == "LSTM" else state[0])

    def _run_layers(
        self, x: jax.Array, initial: State | None, running: jax.Array | None
    ) -> tuple[jax.Array, State]:
        """Run every layer and direction on `x`, `(time, batch, features)`."""
        final_states: list[State] = []
        for layer in range(self.num_layers):
            if layer > 0 and self.training and (rate := rate_of(self, "dropout")) != 0:
                x = drop(0, x, rate, True, self.next_key())
            outputs = []
            for direction, suffix in enumerate(self._suffixes(layer)):
                row = layer * self._num_directions() + direction
                state = None if initial is None else tuple(part[row] for part in initial)
                weights = self._get_weights(suffix)
                reverse = direction == 1
                output, state = run_sequence(self.mode, weights, x, state, running, reverse)
                outputs.append(output)
                final_states.append(state)
            x = jnp.concatenate(outputs, -1)
        # This turns [(h, c), (h, c), ...] into (every h stacked, every c stacked).
        return x, tuple(jnp.stack(parts) for parts in zip(*final_states, strict=True))

    def extra_repr(self) -> str:
        return self._describe_options(
            proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False
        )


def _check_lengths(given: Any, batch: tuple[int, ...], steps: int) -> jax.Array:
    """Return the lengths as `(1, batch, 1)`. Their range is checked unless they are traced."""
    lengths = as_array(given, "lengths")
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"lengths must be integers, not {describe(lengths)}. Use astype(int).")
    if lengths.shape != batch:
        raise ValueError(f"Expected lengths of shape {batch}, one a sequence, got {lengths.shape}.")
    if not any(map(is_traced, jax.tree.leaves(given))):
        values = np.asarray(given).astype(np.int64)
        bad = values[(values < 1) | (values > steps)]
        if bad.size:
            raise ValueError(f"Each length must be from 1 to the input's {steps}, not {bad[0]}.")
    return lengths.astype(int).reshape(1, -1, 1)


def _mask_padding(x: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return `x` with zeros as its padding, and a mask `(time, batch, 1)` of the real steps.

    A traced length that is out of range cannot raise an error. That sequence is filled with NaN and
    runs for every step, so that the mistake shows in the output.
    """
    bad = (lengths < 1) | (lengths > x.shape[0])
    running = jnp.arange(x.shape[0])[:, None, None] < lengths
    return nan_where(bad, jnp.where(running, x, 0)), running | bad


class RNN(_SequenceLayer):
    """Runs Elman's recurrent network over a sequence.

        h = nonlinearity(W_ih x + b_ih + W_hh h + b_hh)

    A call returns `output, h`. The input is `(time, batch, input_size)`, and `output` is the last
    layer's `h` at every step, `(time, batch, directions * hidden_size)`. The final state `h` is
    `(num_layers * directions, batch, hidden_size)`. `forward` also takes an initial state and the
    lengths of padded sequences. Every parameter starts uniform within `1 / sqrt(hidden_size)` of
    zero.

    Arguments:

    - `input_size`: the number of features in `x`.
    - `hidden_size`: the number of features in the state.
    - `num_layers`: the number of layers, each of which reads the output of the layer before.
    - `nonlinearity`: "tanh" or "relu".
    - `bias`: whether the layer has the biases `b_ih` and `b_hh`.
    - `batch_first`: whether the input and `output` are `(batch, time, features)`. The state's shape
      stays the same.
    - `dropout`: the dropout probability between layers. In training mode, the call then needs
      `rng=`.
    - `bidirectional`: whether each layer also runs backwards with its own weights, which makes
      `directions` 2.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.

    >>> output, h = nn.RNN(3, 4).init(0)(jnp.ones((5, 2, 3)))
    >>> output.shape, h.shape
    ((5, 2, 4), (1, 2, 4))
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


class LSTM(_SequenceLayer):
    """Runs a long short-term memory (Hochreiter and Schmidhuber, 1997) over a sequence.

        i, f, g, o = split(W_ih x + b_ih + W_hh h + b_hh)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    A call returns `output, (h, c)`. The input is `(time, batch, input_size)`, and `output` is the
    last layer's `h` at every step, `(time, batch, directions * hidden_size)`. The final states `h`
    and `c` are `(num_layers * directions, batch, hidden_size)`. `forward` also takes an initial
    state and the lengths of padded sequences. Every parameter starts uniform within
    `1 / sqrt(hidden_size)` of zero.

    Arguments:

    - `input_size`: the number of features in `x`.
    - `hidden_size`: the number of features in the state.
    - `num_layers`: the number of layers, each of which reads the output of the layer before.
    - `bias`: whether the layer has the biases `b_ih` and `b_hh`.
    - `batch_first`: whether the input and `output` are `(batch, time, features)`. The state's shape
      stays the same.
    - `dropout`: the dropout probability between layers. In training mode, the call then needs
      `rng=`.
    - `bidirectional`: whether each layer also runs backwards with its own weights, which makes
      `directions` 2.
    - `proj_size`: if above 0, each new `h` is multiplied by a matrix `W_hr`, and this size replaces
      `hidden_size` in the shapes of `h` and `output`. It must be below `hidden_size`.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.

    >>> lstm = nn.LSTM(3, 4, batch_first=True).init(0)
    >>> output, (h, c) = lstm(jnp.ones((2, 5, 3)), lengths=[5, 2])
    >>> output.shape, h.shape
    ((2, 5, 4), (1, 2, 4))
    >>> output[1, 2].tolist()  # The second sequence has ended.
    [0.0, 0.0, 0.0, 0.0]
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


class GRU(_SequenceLayer):
    """Runs gated recurrent units (Cho et al., 2014) over a sequence.

        x_r, x_z, x_n = split(W_ih x + b_ih)
        h_r, h_z, h_n = split(W_hh h + b_hh)
        z = sigmoid(x_z + h_z)
        h = z * h + (1 - z) * tanh(x_n + sigmoid(x_r + h_r) * h_n)

    A call returns `output, h`. The input is `(time, batch, input_size)`, and `output` is the last
    layer's `h` at every step, `(time, batch, directions * hidden_size)`. The final state `h` is
    `(num_layers * directions, batch, hidden_size)`. `forward` also takes an initial state and the
    lengths of padded sequences. Every parameter starts uniform within `1 / sqrt(hidden_size)` of
    zero.

    Arguments:

    - `input_size`: the number of features in `x`.
    - `hidden_size`: the number of features in the state.
    - `num_layers`: the number of layers, each of which reads the output of the layer before.
    - `bias`: whether the layer has the biases `b_ih` and `b_hh`.
    - `batch_first`: whether the input and `output` are `(batch, time, features)`. The state's shape
      stays the same.
    - `dropout`: the dropout probability between layers. In training mode, the call then needs
      `rng=`.
    - `bidirectional`: whether each layer also runs backwards with its own weights, which makes
      `directions` 2.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.

    >>> output, h = nn.GRU(3, 4, bidirectional=True).init(0)(jnp.ones((5, 1, 3)))
    >>> output.shape, h.shape
    ((5, 1, 8), (2, 1, 4))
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
