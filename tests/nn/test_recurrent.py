import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from pytreenet import nn

STACKS = [nn.RNN, nn.GRU, nn.LSTM]
X = np.random.default_rng(0).normal(size=(5, 2, 3)).astype("f4")


def filled(layer):
    rng = np.random.default_rng(1)
    shapes = {name: array.shape for name, array in layer.named_parameters()}
    return layer.load_state_dict({k: rng.uniform(-0.7, 0.7, v) for k, v in shapes.items()})


def close(actual, expected, tolerance=1e-5):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.shape == wanted.shape
        assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def numpy_step(layer, arrays, suffix, x, h, c):
    from_x = x @ arrays["weight_ih" + suffix].T + arrays.get("bias_ih" + suffix, 0)
    from_h = h @ arrays["weight_hh" + suffix].T + arrays.get("bias_hh" + suffix, 0)
    if layer.mode == "LSTM":
        i, f, g, o = np.split(from_x + from_h, 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c) @ arrays.get("weight_hr" + suffix, np.eye(4)).T, c
    if layer.mode == "GRU":
        r, z, _ = np.split(sigmoid(from_x + from_h), 3, -1)
        return z * h + (1 - z) * np.tanh(from_x[..., 8:] + r * from_h[..., 8:]), c
    return np.tanh(from_x + from_h) if layer.mode == "RNN_TANH" else (from_x + from_h).clip(0), c


def numpy_sequence(layer, arrays, x, h0, c0):
    """One unbatched sequence, step by step."""
    finals = []
    for depth in range(layer.num_layers):
        outputs = []
        for suffix, order in [("", 1), ("_reverse", -1)][: 1 + layer.bidirectional]:
            h, c, steps = h0[len(finals)], c0[len(finals)], []
            for now in x[::order]:
                h, c = numpy_step(layer, arrays, f"_l{depth}{suffix}", now, h, c)
                steps.append(h)
            outputs.append(steps[::order])
            finals.append((h, c))
        x = np.concatenate(outputs, -1)
    return x, *map(np.stack, zip(*finals, strict=True))


def arrays_of(layer):
    return {name: np.asarray(array, "f8") for name, array in layer.state_dict().items()}


def states(layer):
    rng, rows = np.random.default_rng(2), layer.num_layers * (1 + layer.bidirectional)
    return rng.normal(size=(rows, 2, layer.proj_size or 4)), rng.normal(size=(rows, 2, 4))


def as_hx(layer, h, c):
    return (h, c) if layer.mode == "LSTM" else h


def numpy_batch(layer, arrays, lengths):
    h0, c0 = states(layer)
    runs = [
        numpy_sequence(layer, arrays, X[:n, i], h0[:, i], c0[:, i]) for i, n in enumerate(lengths)
    ]
    runs = [(np.pad(y, [(0, len(X) - len(y)), (0, 0)]), h, c) for y, h, c in runs]
    y, h, c = (np.stack(parts, 1) for parts in zip(*runs, strict=True))
    return y, as_hx(layer, h, c)


def total(outputs):
    return sum((leaf**2).sum() for leaf in jax.tree.leaves(outputs))


@pytest.mark.parametrize(
    "layer, lengths",
    [
        (nn.RNN(3, 4, bidirectional=True), None),
        (nn.RNN(3, 4, 2, "relu", bias=False), [5, 1]),
        (nn.GRU(3, 4, bias=False), None),
        (nn.GRU(3, 4, bidirectional=True), [2, 4]),
        (nn.LSTM(3, 4), None),
        (nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), [3, 5]),
    ],
    ids=repr,
)
@pytest.mark.sampled
def test_outputs_and_both_modes_of_derivative_match_a_numpy_loop(layer, lengths):
    layer, rng = filled(layer), np.random.default_rng(3)
    arrays = arrays_of(layer)
    change = {name: rng.normal(size=array.shape).astype("f4") for name, array in arrays.items()}

    def run(arrays):
        return layer.with_arrays(arrays)(X, as_hx(layer, *states(layer)), lengths=lengths)

    def moved(by):
        shifted = {name: array + by * change[name].astype("f8") for name, array in arrays.items()}
        return total(numpy_batch(layer, shifted, lengths or [5, 5]))

    @jax.jit
    def ours(arrays):
        forward = jax.jvp(lambda arrays: total(run(arrays)), (arrays,), (change,))[1]
        grads = jax.grad(lambda arrays: total(run(arrays)))(arrays)
        return run(arrays), forward, sum((grads[name] * change[name]).sum() for name in change)

    outputs, forward, backward = ours(layer.state_dict())
    close(outputs, numpy_batch(layer, arrays, lengths or [5, 5]))
    assert_allclose([forward, backward], (moved(1e-6) - moved(-1e-6)) / 2e-6, rtol=1e-4)


def test_second_derivatives_match_a_numpy_loop():
    layer = filled(nn.GRU(3, 4))
    arrays, change = arrays_of(layer), np.random.default_rng(3).normal(size=(12, 4))

    def ours(by):
        moved = layer.replace(weight_hh_l0=layer.weight_hh_l0 + by * change)
        return total(moved(X, states(layer)[0]))

    def exact(by):
        moved = arrays | {"weight_hh_l0": arrays["weight_hh_l0"] + by * change}
        return total(numpy_batch(layer, moved, [5, 5]))

    expected = (exact(1e-4) - 2 * exact(0) + exact(-1e-4)) / 1e-8
    assert_allclose(jax.jit(jax.grad(jax.grad(ours)))(0.0), expected, rtol=1e-4)


@pytest.mark.parametrize(
    "cell",
    [nn.RNNCell(3, 4), nn.RNNCell(3, 4, False, "relu"), nn.GRUCell(3, 4), nn.LSTMCell(3, 4)],
    ids=repr,
)
def test_a_cell_takes_one_step_with_or_without_a_batch_and_a_state(cell):
    cell, (h, c) = filled(cell), np.random.default_rng(2).normal(size=(2, 2, 4))
    for x, state in [(X[0], (h, c)), (X[0, 0], (h[0], c[0]))]:
        expected = numpy_step(cell, arrays_of(cell), "", x, *state)
        close(jax.jit(cell)(x, as_hx(cell, *state)), as_hx(cell, *expected))
    expected = numpy_step(cell, arrays_of(cell), "", X[0], 0 * h, 0 * c)
    close(jax.jit(cell)(X[0]), as_hx(cell, *expected))


def test_batch_first_moves_the_output_but_not_the_state():
    layer = filled(nn.LSTM(3, 4, 3, batch_first=True))
    output, state = jax.jit(layer)(X.swapaxes(0, 1), states(layer))
    close((output.swapaxes(0, 1), state), numpy_batch(layer, arrays_of(layer), [5, 5]))


def test_one_sequence_needs_no_batch_axis():
    layer = filled(nn.LSTM(3, 4, batch_first=True, bidirectional=True))
    h, c = (part[:, 0] for part in states(layer))
    output, state = jax.jit(layer)(X[:, 0], (h, c), lengths=3)
    close((output[:3], state), numpy_sequence(layer, arrays_of(layer), X[:3, 0], h, c))
    assert_array_equal(output[3:], 0)


def test_nan_in_the_padding_reaches_neither_outputs_nor_gradients():
    layer, dirty = filled(nn.LSTM(3, 4, bidirectional=True)), X.copy()
    dirty[2:, 0] = np.nan
    run = jax.jit(jax.value_and_grad(lambda m, x: total(m(x, lengths=[2, 5])), (0, 1)))
    close(run(layer, dirty), run(layer, X), 0)


@pytest.mark.parametrize("bad", [0, -1, 6])
def test_a_bad_length_raises_when_visible_and_gives_nan_when_traced(bad):
    layer, lengths = filled(nn.RNN(3, 4, nonlinearity="relu")), np.array([3, bad])
    with pytest.raises(ValueError, match=f"from 1 to the input's 5, not {bad}"):
        layer(X, lengths=lengths)
    for result in jax.jit(layer)(X, lengths=lengths):
        assert np.isfinite(result[:, 0]).all() and np.isnan(result[:, 1]).all()


def test_dropout_acts_between_layers_and_only_in_training():
    layer = nn.RNN(3, 3, 2, "relu", bias=False, dropout=0.75)
    passing = {name: np.eye(3) * ("ih" in name) for name, _ in layer.named_parameters()}
    layer, ones = layer.load_state_dict(passing), np.ones((50, 8, 3))
    output, h = jax.jit(layer)(ones, rng=0)
    assert set(np.unique(output)) == {0, 4} and abs((output == 0).mean() - 0.75) < 0.05
    assert_array_equal(h[0], 1)
    assert_array_equal(jax.jit(layer.eval())(ones)[0], 1)
    with pytest.raises(RuntimeError, match="rng="):
        jax.eval_shape(layer, ones)


def test_a_second_call_outside_jit_compiles_nothing(caplog):
    layer = filled(nn.LSTM(3, 4))
    first = layer(X)
    with jax.log_compiles():
        second = layer(X)
    assert not caplog.records
    close(second, first, 0)


def test_dropout_with_one_layer_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="num_layers=1") as caught:
        nn.GRU(3, 4, dropout=0.5)
    assert caught[0].filename == __file__


def test_every_parameter_starts_uniform_within_the_inverse_root_of_the_hidden_size():
    arrays = nn.LSTM(7, 100).init(0).state_dict()
    assert [(name, array.shape) for name, array in arrays.items()] == [
        ("weight_ih_l0", (400, 7)),
        ("weight_hh_l0", (400, 100)),
        ("bias_ih_l0", (400,)),
        ("bias_hh_l0", (400,)),
    ]
    for array in map(np.asarray, arrays.values()):
        assert 0.097 < abs(array).max() <= 0.1 and abs(array.std() * 3**0.5 - 0.1) < 0.01
    assert not np.array_equal(arrays["bias_ih_l0"], arrays["bias_hh_l0"])


@pytest.mark.parametrize("cls", STACKS)
def test_autocast_narrows_the_products_and_keeps_the_state_in_float32(cls):
    layer = filled(cls(3, 4))
    exact, narrow = jax.jit(layer)(X), jax.jit(layer.autocast(jnp.bfloat16))(X)
    assert narrow[0].dtype == jnp.float32 and not np.array_equal(narrow[0], exact[0])
    close(narrow, exact, 0.02)
    halved = jax.eval_shape(layer.bfloat16(), X.astype(jnp.bfloat16))
    assert halved[0].dtype == jnp.bfloat16
    grads = jax.eval_shape(jax.grad(lambda m: total(m(X))), layer.autocast(jnp.bfloat16))
    assert grads.weight_hh_l0.dtype == jnp.float32


@pytest.mark.parametrize("cls", [nn.GRU, nn.LSTM])
def test_a_batch_sharded_over_explicit_axes_gives_the_same_gradients(cls):
    layer, lengths = filled(cls(3, 4)), np.array([2, 5])
    run = jax.jit(jax.grad(lambda m, x, n: total(m(x, as_hx(m, *states(m)), lengths=n))))
    expected = run(layer, X, lengths)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        sharded = jax.device_put(X, P(None, "data")), jax.device_put(lengths, P("data"))
        close(run(layer, *sharded), expected)
        layer = jax.device_put(layer, P())
    close(run(layer, *sharded), expected)


@pytest.mark.parametrize(
    "layer, args, error, message",
    [
        (nn.GRU(2, 4), (X,), ValueError, r"\(time, batch, 2\) or \(time, 2\), got \(5, 2, 3\)"),
        (nn.GRUCell(3, 4), (X,), ValueError, r"\(batch, 3\) or \(3\), got \(5, 2, 3\)"),
        (nn.GRU(3, 4), (X[:0],), ValueError, "at least one step"),
        (nn.GRU(3, 4), (X, np.zeros((1, 1, 4))), ValueError, r"\(1, 2, 4\), got \(1, 1, 4\)"),
        (nn.GRU(3, 4), (X, (np.zeros((2, 4)),)), TypeError, "one array"),
        (nn.LSTM(3, 4), (X, np.zeros((2, 1, 2, 4))), TypeError, "pair"),
        (nn.LSTMCell(3, 4), (X[0], (np.zeros((2, 4)), np.zeros(4))), ValueError, "state c"),
        (nn.GRU(3, 4), (X, None, [3]), ValueError, r"lengths of shape \(2,\)"),
        (nn.GRU(3, 4), (X, None, [3.0, 2.0]), TypeError, "integers"),
    ],
)
def test_a_wrong_input_gives_expected_against_received(layer, args, error, message):
    with pytest.raises(error, match=message):
        filled(layer)(*args)


@pytest.mark.parametrize("layer", [nn.LSTM(3, 4), nn.GRUCell(3, 4)], ids=repr)
def test_a_stack_of_models_needs_vmap(layer):
    with pytest.raises(ValueError, match="vmap"):
        jax.tree.map(lambda leaf: leaf[None], filled(layer))(X[0])


@pytest.mark.parametrize(
    "cls, options, error",
    [
        (nn.RNN, {"nonlinearity": "gelu"}, ValueError),
        (nn.RNN, {"num_layers": 0}, ValueError),
        (nn.GRU, {"dropout": 1.5}, ValueError),
        (nn.GRU, {"proj_size": 2}, TypeError),
        (nn.LSTM, {"proj_size": 4}, ValueError),
        (nn.LSTM, {"batch_first": 0.5}, TypeError),
        (nn.RNNCell, {"bias": "relu"}, TypeError),
    ],
)
def test_an_impossible_argument_fails_at_construction(cls, options, error):
    with pytest.raises(error, match=next(iter(options))):
        cls(3, 4, **options)


def test_repr_shows_what_differs_from_the_defaults():
    lstm, cell = nn.LSTM(3, 4, 2, batch_first=True), nn.RNNCell(3, 4, nonlinearity="relu")
    assert repr(filled(lstm)) == "LSTM(3, 4, num_layers=2, batch_first=True)"
    assert repr(filled(cell)) == "RNNCell(3, 4, nonlinearity=relu)"
