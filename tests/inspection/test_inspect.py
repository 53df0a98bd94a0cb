import dataclasses
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn

X = jax.random.normal(jax.random.key(0), (5, 4))


def close(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), first, second)


def total(output):
    return jnp.sin(output).sum()


class Gain(ptn.Module):
    gain: jax.Array

    def forward(self, x):
        return self.gain * x


class Small(ptn.Module):
    """From x = 2 and n = 1: first 6, square 36, sum 38, second 190, square#1 36100."""

    def __init__(self):
        self.first, self.second, self.square = Gain(3.0), Gain(5.0), nn.Sequential(jnp.square)

    def forward(self, x, *, n=None):
        y = self.record("sum", self.square(self.first(x)) + n * x)
        return {"z": self.square(self.second(y)), "a": y.astype(int)}


def small(**options):
    return ptn.inspect(Small(), jnp.array(2.0), n=jnp.array(1), loss=lambda o: o["z"], **options)


class Block(ptn.Module):
    def __init__(self):
        self.fc, self.bn, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.4)

    def forward(self, x):
        return x + self.drop(self.record("inner", self.drop(self.bn(self.fc(x)))))


def blocks():
    return [Block().init(seed) for seed in range(3)]


def test_blobs_come_in_order_with_their_values_and_gradients():
    net = small()
    assert {name: (float(b.data), b.diff and float(b.diff)) for name, b in net.blobs.items()} == {
        "x": (2, 70300),
        "n": (1, None),
        "first": (6, 22800),
        "square": (36, 1900),
        "sum": (38, 1900),
        "second": (190, 380),
        "square#1": (36100, 1),
    }
    assert list(net.blobs) == ["x", "n", "first", "square", "sum", "second", "square#1"]
    assert list(net.layers) == ["first", "square", "second", "square#1"]
    assert net.params["first"]["gain"].diff == 45600 and net.params["second"][0].diff == 14440
    assert list(net.output) == ["z", "a"] and net.loss == 36100 and net.losses == {"loss": 36100}


def test_named_losses_are_summed_and_without_a_loss_there_are_no_gradients():
    net = ptn.inspect(Gain(3.0), 2.0, loss=lambda y: {"z": y, "a": y**2})
    assert list(net.losses.items()) == [("z", 6), ("a", 36)] and net.loss == 42
    assert net.params[""]["gain"].diff == 26
    plain = ptn.inspect(nn.Sequential(Gain(3.0)), np.ones(2))
    assert plain.loss is plain.blobs["0"].diff is plain.params["0"][0].diff is None


def test_several_outputs_have_a_gradient_each_and_integers_none():
    model = nn.Sequential(nn.LSTM(4, 3), lambda out: out[1][0]).init(0)
    (outputs, (hidden, cell)) = ptn.inspect(model, X, loss=jnp.sum).blobs["0"].diff
    assert not outputs.any() and not cell.any() and (hidden == 1).all()
    net = ptn.inspect(
        nn.Sequential(Small()).set_submodule("0", _Fixed()), 2.0, loss=lambda o: o["z"]
    )
    assert net.blobs["0"].diff == {"z": 1, "a": None}


class _Fixed(Small):
    def forward(self, x):
        return super().forward(x, n=1)


def test_tied_weights_show_the_whole_gradient_and_frozen_ones_none():
    model = nn.Sequential(Gain(3.0), Gain(0.0), Gain(1.0)).tie("1.gain", "0.gain")
    net = ptn.inspect(model.requires_grad_(False, at="2"), jnp.array(1.0), loss=lambda y: y)
    assert [(p["gain"].data, p["gain"].diff) for p in net.params.values()] == [
        (3, 6),
        (3, 6),
        (1, None),
    ]


def test_inspecting_computes_what_a_step_does_and_changes_nothing():
    model = nn.Sequential(*blocks())
    net = ptn.inspect(model, X, loss=total, rng=1)
    grads = jax.grad(lambda m: total(m.step(X, rng=1)[1]))(model)
    assert np.array_equal(net.output, model.step(X, rng=1)[1])
    close(net.params["1.fc"]["weight"].diff, grads[1].fc.weight)
    assert ptn.tree_equal(model, nn.Sequential(*blocks())) and ptn.tree_equal(net.model, model)


def test_a_patch_replaces_a_blob_and_the_model_runs_on_from_it():
    net = small(patch={"sum": 2, "square#1": lambda y: y + 1})
    assert net.output["z"] == 101 and net.blobs["sum"].diff == 100 and net.blobs["first"].diff == 0
    assert small(patch={"x": np.array(1.0)}).blobs["sum"].data == 10
    tree = ptn.inspect(nn.Sequential(_Fixed()), 2.0, patch={"0": {"a": 1, "z": 7.0}})
    assert list(tree.output.items()) == [("z", 7), ("a", 1)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"patch": {"frist": 0}}, KeyError, "Did you mean 'first'"),
        ({"patch": {"first": jnp.ones(3)}}, ValueError, r"float32\[3\], where the blob is"),
        ({"patch": {"n": 0.5}}, ValueError, "int32"),
        ({"only": "conv*"}, ValueError, "matches nothing"),
        ({"patch": ["first"]}, TypeError, "dict"),
    ],
)
def test_a_patch_or_glob_that_does_not_fit_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        small(**options)


def test_bad_models_and_losses_are_refused():
    with pytest.raises(RuntimeError, match="init"):
        ptn.inspect(Block(), X)
    with pytest.raises(ValueError, match="scalar"):
        ptn.inspect(Gain(1.0), X, loss=jnp.sin)
    with pytest.raises(KeyError, match="Did you mean 'second'"):
        small().blobs["secnod"]


def test_only_keeps_just_the_blobs_that_match():
    model = nn.Sequential(*blocks())
    some, everything = (ptn.inspect(model, X, loss=total, rng=0, only=o) for o in ("*.bn", None))
    assert list(some.blobs) == list(some.layers) == ["0.bn", "1.bn", "2.bn"]
    close(some.blobs["1.bn"], everything.blobs["1.bn"])
    # For each: input, output, gradient. For the model: the same three.
    assert sum(leaf.shape == X.shape for leaf in jax.tree.leaves(some)) == 12


def test_recording_leaves_no_trace_in_a_plain_call():
    class Quiet(Gain):
        def forward(self, x):
            return self.record("y", super().forward(x))

    loud, quiet = (str(jax.make_jaxpr(lambda m: m(X))(cls(2.0))) for cls in (Gain, Quiet))
    assert loud == quiet


def test_a_layer_shows_itself_and_runs_alone_with_the_same_mask_and_state():
    net = ptn.inspect(nn.Sequential(*blocks()).autocast(jnp.bfloat16), X, rng=0)
    for name, layer in net.layers.items():
        assert np.array_equal(layer.forward(), net.blobs[name].data), name
    first, second = net.layers["1.drop"], net.layers["1.drop#1"]
    masks = [layer.forward(jnp.ones_like(X)) == 0 for layer in (first, second)]
    assert np.array_equal(masks[0], first.output == 0) and not np.array_equal(*masks)
    assert net.layers[0].name == "0.fc" and np.array_equal(net.layers[0].inputs[0], X)
    assert first.p == 0.4 and "p" in dir(first) and list(net.layers[0].params) == ["weight", "bias"]


def test_a_range_runs_again_through_the_models_own_code():
    net, calls = small(), []
    assert net.forward(start="square", end="second") == 190 and net.forward() == {"loss": 36100}
    assert net.forward(jnp.array(1.0), start="square", end="second") == 15
    assert net.forward(jnp.array(2.0), start="square#1") == {"loss": 4}
    assert net.forward(jnp.array(1.0), end="second") == 50
    with pytest.raises(ValueError, match="Swap"):
        net.forward(start="second", end="first")
    counted = Small().register_forward_hook(lambda *_: calls.append(None), at="first")
    net = ptn.inspect(counted, 2.0, n=1)
    assert net.forward(start="second")["z"] == 36100 and len(calls) == 1


def test_a_range_keeps_its_masks():
    net = ptn.inspect(nn.Sequential(*blocks()), X, rng=0)
    assert np.array_equal(net.forward(start="1.drop#1", end="2"), net.output)


def test_a_list_that_a_layer_fills_and_branches_on_values_work_as_ever():
    class Append(ptn.Module):
        def forward(self, x, seen):
            seen.append(x if x > 0 else -x)
            return x

    class Outer(ptn.Module):
        inner: Append

        def forward(self, x):
            self.inner(x, seen := [])
            return 3 * seen[0]

    net = ptn.inspect(Outer(Append()), jnp.array(-2.0), loss=lambda y: y)
    assert net.loss == 6 and net.blobs["x"].diff == -3 and net.layers[0].inputs[1] == []


def test_a_net_leaves_jit_with_one_trace_and_leaves_vmap():
    traces, model = [], nn.Sequential(*blocks())

    @jax.jit
    def look(model, x):
        traces.append(None)
        return ptn.inspect(model, x, loss=total, rng=0)

    nets = [look(model, X * scale) for scale in (1, 2, 3)]
    close(nets[0].blobs, ptn.inspect(model, X, loss=total, rng=0).blobs)
    close(nets[2].forward(start="1", end="2"), nets[2].output)
    assert len(traces) == 1 and len(nets[2].blobs) == 19
    with pytest.raises(ValueError, match="end="):
        nets[0].forward()
    both = jax.vmap(look, (None, 0))(model, jnp.stack([X, 2 * X]))
    close(both.blobs["1.bn"].diff[1], nets[1].blobs["1.bn"].diff)
    close(both.layers["2"].forward(), both.output)


def test_layers_in_a_hand_made_transform_are_left_out():
    class Jitted(ptn.Module):
        inner: ptn.Module

        def forward(self, x):
            return jax.jit(lambda x: self.inner(self.record("hidden", x)))(x)

    model = nn.Sequential(Jitted(Gain(2.0)))
    net = ptn.inspect(model, X, loss=jnp.sum)
    assert list(net.blobs) == ["input", "0"] and (net.blobs["input"].diff == 2).all()
    with pytest.raises(KeyError, match="hand-made transform"):
        ptn.inspect(model, X, patch={"0.inner": 0})


@pytest.mark.parametrize("wrap", [nn.Scan, lambda b: nn.Remat(nn.Scan([*map(nn.Remat, b)]))])
def test_it_sees_through_scan_and_remat(wrap):
    options = {"loss": total, "rng": 0, "patch": {"1.inner": lambda y: y / 2}}
    net, plain = (ptn.inspect(m, X, **options) for m in (wrap(blocks()), nn.Sequential(*blocks())))
    close((net.blobs, net.params), (plain.blobs, plain.params))
    close(net.layers["2.drop#1"].forward(), plain.blobs["2.drop#1"].data)
    close(net.forward(start="1", end="2"), plain.output)


def test_a_scan_with_nothing_wanted_inside_stays_a_scan():
    model = nn.Sequential(nn.Scan(blocks()), nn.Tanh())

    def program(only):
        return str(jax.make_jaxpr(lambda: ptn.inspect(model, X, loss=total, rng=0, only=only))())

    assert "scan" in program("1") and "scan" not in program("0.1.fc")
    net = ptn.inspect(model, X, rng=0, only="0")
    close(net.layers["0"].forward(), ptn.inspect(model, X, rng=0).blobs["0"].data)


def test_an_ensembles_blobs_have_a_first_axis_of_members():
    ensemble = nn.Ensemble([block.eval() for block in blocks()])
    patch = jnp.stack([X * scale for scale in range(3)])
    net = ptn.inspect(ensemble, X, loss=total, patch={"inner": lambda y: y + 1})
    assert list(net.blobs) == ["x", "fc", "bn", "drop", "inner", "drop#1"]
    for index, member in enumerate(ensemble):
        alone = ptn.inspect(member, X, loss=total, patch={"inner": lambda y: y + 1})
        own = jax.tree.map(lambda x: x[index], (net.blobs["bn"], net.params))  # noqa: B023
        close(own, (alone.blobs["bn"], alone.params))
    close(ptn.inspect(ensemble, X, patch={"inner": patch}).output, X[None] + patch)
    close(net.layers["fc"].forward(2 * X)[1], ensemble[1].fc(2 * X))
    close(net.forward(start="fc", end="drop#1"), net.blobs["drop#1"].data)
    mapped = jax.vmap(lambda member: ptn.inspect(member, X))(ensemble.members)
    with pytest.raises(ValueError, match="one member"):
        mapped.forward(start="fc")


def test_a_layer_of_a_nested_ensemble_runs_alone_with_each_members_mask():
    model = nn.Sequential(nn.Ensemble(nn.Scan(Block(), 2), 3)).init(0)
    net = ptn.inspect(model, X, loss=total, rng=0)
    close(net.output, model.step(X, rng=0)[1])
    for name in ("0.1.drop#1", "0.1", "0"):
        close(net.layers[name].forward(), net.blobs[name].data)
    close(net.params["0.1.fc"]["bias"].data, model[0].members.block.fc.bias[:, 1])


def test_a_net_prints_as_a_short_table_with_names_escaped_in_html():
    model = nn.Sequential({"<b>": nn.ReLU()})
    net = ptn.inspect(model, jnp.array([-1.0, 0.0, 3.0, 5.0]), loss=lambda y: 2 * y.sum())
    assert repr(net).splitlines()[2].split() == ["<b>", "float32[4]", "2", "2.12", "50%", "4"]
    assert repr(net).endswith("loss 16") and net.blobs._ipython_key_completions_() == [
        "input",
        "<b>",
    ]
    for shown in (net, net.blobs, net.layers, net.blobs[1]):
        assert "&lt;b&gt;" in shown._repr_html_() and "<b>" not in shown._repr_html_()
    deep = ptn.inspect(nn.Sequential(*[nn.ReLU()] * 100), X)
    assert len(repr(deep).splitlines()) == 62 and len(repr(deep.blobs).splitlines()) == 102


class Masked(ptn.Module):
    def forward(self, x, mask=1.0):
        return x * mask


class Holder(ptn.Module):
    x: ptn.Module

    def forward(self, x, mask=1.0):
        self.record("unused", x)
        return self.x(x, mask)


def test_new_inputs_replace_the_first_ones_and_a_mask_stays():
    net = ptn.inspect(Holder(Masked()), jnp.array(2.0), jnp.array(5.0))
    assert list(net.blobs) == ["x@input", "mask", "unused", "x"] and list(net.blobs[2:]) == [
        "unused",
        "x",
    ]
    assert net.forward(3.0) == net.forward(3.0, start="x") == net.layers["x"].forward(3.0) == 15
    assert net.layers["x"].forward(mask=7.0) == 14


def test_a_record_whose_result_is_dropped_has_no_gradient_and_takes_no_patch():
    net = ptn.inspect(Holder(Masked()), jnp.array(2.0), loss=lambda y: y)
    assert net.blobs["unused"].data == 2 and net.blobs["unused"].diff is None
    with pytest.raises(ValueError, match="drops what record returns"):
        ptn.inspect(Holder(Masked()), 2.0, patch={"unused": 0.0})


def test_a_weak_scalar_stays_weak():
    class Scaled(ptn.Module):
        inner: nn.Identity

        def forward(self, x, t):
            return x * self.inner(t)

    net = ptn.inspect(
        Scaled(nn.Identity()), jnp.ones(2, "bfloat16"), jnp.asarray(0.5), loss=jnp.sum
    )
    assert net.output.dtype == jnp.bfloat16 and net.blobs["inner"].diff == 2


@dataclasses.dataclass(frozen=True)
class Result:
    value: jax.Array
    label: str


def test_a_plain_dataclass_is_a_blob_like_any_other():
    model = nn.Sequential(nn.Sequential(lambda x: Result(2 * x, "a")), lambda r: 3 * r.value)
    blob = ptn.inspect(model, jnp.array(1.0), loss=lambda y: y).blobs["0"]
    assert (blob.data, blob.diff) == (Result(2, "a"), Result(3, "a"))


def test_work_on_the_data_that_has_no_derivative_is_passed_over():
    def on_host(x):
        return jax.pure_callback(np.abs, jax.ShapeDtypeStruct((), "float32"), x)

    model = nn.Sequential(nn.Sequential(on_host), Gain(3.0))
    net = ptn.inspect(model, jnp.array(-2.0), loss=lambda y: y)
    assert net.blobs["0"].diff is None and net.blobs["1"].diff == 1 and net.params["1"][0].diff == 2


def test_a_net_pickles():
    net = ptn.inspect(nn.Sequential(*blocks()), X, loss=total, rng=0)
    close(pickle.loads(pickle.dumps(net)).blobs, net.blobs)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are deferred from Python 3.14.")
def test_an_annotation_may_have_a_name_that_only_type_checkers_know():
    class Net(ptn.Module):
        def forward(self, pixels: OnlyForTyping) -> OnlyForTyping:  # noqa: F821
            return pixels

    assert list(ptn.inspect(Net(), X).blobs) == ["pixels"]
