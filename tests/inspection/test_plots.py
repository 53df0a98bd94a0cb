import io
import sys

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pytest
from matplotlib import pyplot

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

matplotlib.use("agg")

X = np.random.default_rng(0).normal(size=(2, 3, 7, 9)).astype("float32")
ODD = r"_a$\nonsense{$"


def drawn(figure):
    """The figure's first axes, once it has proved that it can be drawn."""
    figure.savefig(io.BytesIO(), format="raw", dpi=20)
    assert not pyplot.get_fignums()
    return figure.axes[0]


def pixels(figure):
    return np.asarray(drawn(figure).images[0].get_array())


@pytest.fixture(scope="module")
def net():
    layers = {ODD: nn.Conv2d(3, 4, 3), "relu": nn.ReLU(), "conv": nn.Conv2d(4, 5, (2, 3))}
    model = nn.Sequential(layers | {"flat": nn.Flatten(), "fc": nn.Linear(100, 6)}).init(0)
    return ptn.inspect(model, X, loss=lambda y: (y**2).sum())


def test_feature_maps_are_tiles_in_reading_order(net):
    blob = net.blobs[ODD]
    for diff, values in [(False, blob.data), (True, blob.diff)]:
        mosaic = pixels(blob.plot(1, diff=diff))
        assert mosaic.shape == (2 * 5 + 1, 2 * 7 + 1)
        np.testing.assert_array_equal(mosaic[:5, 8:], values[1, 1])
        np.testing.assert_array_equal(mosaic[6:, :7], values[1, 2])
    np.testing.assert_array_equal(pixels(net.blobs["fc"].plot()), net.blobs["fc"].data)


def test_filters_show_in_colour_as_a_grid_or_as_a_matrix(net):
    first, second, last = (np.asarray(net.layers[n].weight) for n in (ODD, "conv", "fc"))
    colours = 0.5 + first[1].transpose(1, 2, 0) / (2 * np.abs(first[1]).max())
    np.testing.assert_allclose(pixels(net.layers[ODD].plot())[:3, 4:], colours, atol=1e-6)
    np.testing.assert_array_equal(pixels(net.layers["conv"].plot())[3:5, 8:11], second[1, 2])
    np.testing.assert_array_equal(pixels(net.layers["fc"].plot()), last)
    gradient = net.params["fc"]["weight"].diff
    np.testing.assert_array_equal(pixels(net.layers["fc"].plot(diff=True)), gradient)


@pytest.mark.parametrize(
    "layer, size, tile",
    [
        (nn.Conv1d(2, 4, 3), (2, 5), (2, 3)),
        (nn.Conv2d(1, 4, (2, 3)), (1, 5, 5), (2, 3)),
        (nn.Conv3d(2, 4, (2, 2, 3)), (2, 3, 3, 3), (2, 3)),
        (nn.Conv2d(2, 4, 1), (2, 3, 3), (4, 2)),
    ],
)
def test_every_kind_of_filter_has_a_picture(layer, size, tile):
    layer = ptn.inspect(nn.Sequential(layer).init(0), jnp.ones(size)).layers[0]
    first = layer.weight.ravel()[: tile[0] * tile[1]].reshape(tile)
    np.testing.assert_array_equal(pixels(layer.plot())[: tile[0], : tile[1]], first)


def test_an_ensembles_member_is_chosen_by_index():
    model = nn.Ensemble(nn.Sequential(nn.Conv2d(3, 1, 1)), 3).init(0)
    net, member = ptn.inspect(model, X), model[2]
    np.testing.assert_array_equal(pixels(net.layers[0].plot(2)), member[0].weight[..., 0, 0])
    np.testing.assert_allclose(pixels(net.blobs["0"].plot((2, 1))), member(X)[1, 0], atol=1e-5)


@pytest.mark.parametrize(
    "value",
    [jnp.float32(2), jnp.arange(3), jnp.eye(2) > 0, jnp.zeros((300, 1, 1)), 1j * jnp.ones(2)],
)
def test_any_numbers_have_a_picture(value):
    net = ptn.inspect(nn.Identity(), (value, None))
    assert pixels(net.blobs[0].plot())[0, 0] == abs(np.asarray(value).flat[0] * 1)


def test_gradients_are_root_mean_squares_in_call_order(net):
    figure = net.plot_gradients()
    blobs, params = drawn(figure), figure.axes[1]
    expected = [np.sqrt(np.mean(np.square(blob.diff))) for blob in net.blobs.values()]
    np.testing.assert_allclose(blobs.lines[0].get_xdata(), expected, rtol=1e-5)
    assert [label.get_text() for label in params.get_yticklabels()][1:] == ["conv", "fc"]
    last = np.concatenate([blob.diff.ravel() for blob in net.params["fc"].values()])
    assert params.lines[0].get_xdata()[-1] == pytest.approx(np.sqrt(np.mean(last**2)), rel=1e-5)


def test_what_is_zero_or_not_finite_is_marked(net):
    patch = {"relu": lambda x: x.at[0, 1, 2, 3].set(jnp.nan)}
    broken = ptn.inspect(net.model, X, loss=lambda y: (y**2).sum(), patch=patch)
    assert "1 not finite" in drawn(broken.blobs["relu"].plot()).get_title()
    dead = ptn.inspect(net.model, X, loss=lambda y: 0 * y.sum())
    for each, label in [(broken, "not finite"), (dead, "zero")]:
        assert drawn(each.plot_gradients()).get_legend().texts[0].get_text() == label


@pytest.mark.parametrize("members", [None, 3])
def test_a_history_has_a_panel_for_each_value_and_a_line_for_each_member(members):
    model = nn.Linear(9, 1) if members is None else nn.Ensemble(nn.Linear(9, 1), members)
    data = X.reshape(-1, 9), X.reshape(-1, 9)[:, :1]
    trainer = ptn.Trainer(model.init(0), optax.sgd(0.1), loss=F.mse_loss)
    _, history = trainer.fit(
        data, epochs=2, validation=data, metrics={ODD: F.l1_loss}, progress=False
    )
    figure = history.plot()
    steps, loss, metric = drawn(figure), *figure.axes[1:]
    for axes, values in [
        (steps, [history.step_losses]),
        (loss, [history["loss"], history["val_loss"]]),
        (metric, [history[ODD], history[f"val_{ODD}"]]),
    ]:
        expected = np.column_stack(values).T
        np.testing.assert_allclose([line.get_ydata() for line in axes.lines], expected)
    assert [text.get_text() for text in metric.get_legend().texts] == ["training", "validation"]


def test_bad_input_is_explained(net):
    plain = ptn.inspect(net.model, X)
    for error, words, plot in [
        (ValueError, "trainer.fit", ptn.History().plot),
        (ValueError, "loss=", plain.plot_gradients),
        (ValueError, "loss=", lambda: plain.blobs["fc"].plot(diff=True)),
        (ValueError, r"no filters.*blobs\['relu'\]", net.layers["relu"].plot),
        (ValueError, "no number", ptn.inspect(nn.Identity(), jnp.ones(0)).blobs[0].plot),
        (IndexError, r"within \(2,\)", lambda: net.blobs["relu"].plot(2)),
        (IndexError, "drawn whole", lambda: net.blobs["fc"].plot(1)),
        (TypeError, "index must be", lambda: net.blobs["relu"].plot("0")),
        (TypeError, "jit", lambda: jax.jit(lambda x: ptn.inspect(net.model, x).blobs[0].plot())(X)),
    ]:
        with pytest.raises(error, match=words):
            plot()


def test_a_missing_matplotlib_names_its_install_command(net, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        net.plot_gradients()
