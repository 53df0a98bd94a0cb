"""JAX sorts a dict's keys. A model must see its inputs in the order of a plain call."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

COLUMNS = {"z": np.float32([1, 2, 3, 4]), "a": np.float32([5, 0, 7, 1])}
WANTED = COLUMNS["z"][:, None]


class First(ptn.Module):
    """Gives the dict's first value."""

    def __init__(self):
        self.pick = nn.Linear(2, 1, bias=False).load_state_dict({"weight": [[1.0, 0.0]]})

    def forward(self, columns):
        assert type(columns) is dict and list(columns) == ["z", "a"]
        return self.pick(jnp.stack(list(columns.values()), 1))


@pytest.mark.parametrize("setting", ["plain", "accumulate", "mesh", "ensemble"])
def test_a_trainer_keeps_the_order(setting):
    model = nn.Ensemble([First(), First()]) if setting == "ensemble" else First()
    options = {"accumulate": {"accumulate": 2}, "mesh": {"mesh": jax.make_mesh((2,), ("data",))}}
    trainer = ptn.Trainer(model, optax.sgd(0.1), loss=F.mse_loss, **options.get(setting, {}))
    losses = [
        trainer.step(COLUMNS, WANTED)[1],
        trainer.inspect(COLUMNS, WANTED).losses["loss"],
        trainer.evaluate((COLUMNS, WANTED))["loss"],
        trainer.fit((COLUMNS, WANTED))[1]["loss"][0],
        trainer.fit([(COLUMNS, WANTED)])[1]["loss"][0],
    ]
    assert not np.any([np.any(np.asarray(loss)) for loss in losses])
    assert (np.asarray(trainer.predict((COLUMNS,))) == WANTED).all()


def test_predict_keeps_the_order_of_an_output():
    class Both(First):
        def forward(self, columns):
            return columns

    output = ptn.Trainer(Both(), optax.sgd(0.1), loss=F.mse_loss).predict(COLUMNS, batch_size=2)
    assert type(output) is dict and list(output) == ["z", "a"]


def test_build_summary_and_inspect_keep_the_order():
    class Named(ptn.Module):
        def build(self, columns):
            self.names, self.first = tuple(columns), First()

        def forward(self, columns):
            return self.first(columns)

    model = Named().init(0, COLUMNS)
    assert model.names == ("z", "a")
    assert "pick" in str(ptn.summary(model, COLUMNS))
    np.testing.assert_array_equal(ptn.inspect(model, COLUMNS).blobs["first"].data, WANTED)


def test_a_jitted_stateful_method_keeps_the_order():
    class Echo(First):
        @ptn.stateful(jit=True)
        def echo(self, columns):
            return {"y": self(columns), **columns}

    _, result = Echo().echo(COLUMNS)
    assert type(result) is dict and list(result) == ["y", "z", "a"]
