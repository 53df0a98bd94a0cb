"""No field has a meaning because of its name."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

NAMES = ["block", "members", "_stack", "_resumable", "num_batches_tracked", "_shown", "n", "model"]
X = jnp.linspace(-1, 1, 24).reshape(8, 3)


def model_with(name):
    """A lazy model with a child and a parameter of this name. A class default makes it visible."""

    def build(self, x):
        setattr(self, name, nn.Dense(2))
        self.offset = jnp.ones(1) * 2  # A constant that is made in build must be a real array.
        self.inner = nn.Identity().register_parameter(name, jnp.ones(()))
        self.scratch = ptn.Buffer(jnp.zeros(1), persistent=False)

    def forward(self, x):
        return getattr(self, name)(x) * getattr(self.inner, name) + self.offset[0]

    return type("Net", (ptn.Module,), {name: None, "build": build, "forward": forward})


@pytest.mark.parametrize("name", NAMES)
def test_a_field_is_ordinary_through_init_training_saving_and_loading(name, tmp_path):
    def trained(name):
        model = model_with(name)().init(0, X)
        model = model.with_arrays({f"{name}.weight": jnp.ones((2, 3)), f"{name}.bias": X[0, :2]})
        trainer = ptn.Trainer(model, optax.sgd(0.1), loss=F.mse_loss)
        return trainer.fit((X, X[:, :2]), epochs=2, batch_size=4)

    trainer, history = trained(name)
    assert history["loss"] == trained("ordinary")[1]["loss"]
    model = trainer.model
    assert set(model.state_dict()) == {"offset", f"{name}.weight", f"{name}.bias", f"inner.{name}"}
    assert name in ptn.inspect(model, X).blobs
    assert ptn.summary(model, X).layers[name].parameters == 8

    ptn.save(tmp_path / "model", model.replace(scratch=jnp.ones(1)))
    loaded = ptn.load(tmp_path / "model", type(model)())
    np.testing.assert_array_equal(loaded(X), model(X))
    assert loaded.scratch == 0  # Only a trainer's file has the arrays that are not persistent.

    state = model.state_dict()
    del state[f"inner.{name}"]
    with pytest.raises(ValueError, match=f"missing: inner.{name}"):
        model.load_state_dict(state)


@pytest.mark.parametrize("name", ["members", "_stack", "_child", "_hold"])
def test_a_subclass_of_scan_may_have_such_a_field(name):
    class Tagged(nn.Scan):
        def __init__(self):
            super().__init__(nn.Dense(3), 2)
            setattr(self, name, nn.Linear(1, 1, bias=False))

    model = Tagged().init(0, X)
    assert {"1.weight", f"{name}.weight"} <= set(model.state_dict())
    np.testing.assert_allclose(model(X), model[1](model[0](X)), rtol=1e-5, atol=1e-6)
