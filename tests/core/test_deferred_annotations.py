"""Since Python 3.14, an annotation may name something that does not exist when it is read."""

import inspect
import sys
import typing

import jax
import jax.numpy as jnp
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn

if typing.TYPE_CHECKING:
    from jax import Array

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are evaluated.")


def test_a_field_may_name_its_own_class():
    class Tree(ptn.Module):
        value: jax.Array
        left: Tree | None = None  # noqa: F821

    tree = Tree(1, Tree(2))
    assert jax.tree.leaves(tree) == [1, 2]
    assert list(inspect.signature(Tree).parameters) == ["value", "left"]


def test_annotations_may_use_names_imported_only_for_typing():
    class Base(ptn.Module):
        def __init__(self, w: Array):
            self.w = w

        def forward(self, x: Array) -> Array:
            return self.w * x

        @ptn.stateful(jit=True)
        def grow(self, by: Array) -> None:
            self.w += by

    class More(Base):
        shift: Array = 1
        gain: Array | None = 2

    model = nn.Remat(More(jnp.array(2.0)))
    assert model.shift.dtype == model.gain.dtype == jnp.float32
    assert model.grow(1.0)(2.0) == 6
    assert list(inspect.signature(Base).parameters) == ["w"]


def test_the_tools_that_read_a_signature_take_such_names():
    class Lazy(ptn.Module):
        def build(self, x: Array) -> None:
            self.w = jnp.ones(x.shape[-1])

        def forward(self, x: Array) -> Array:
            return x @ self.w

    x = jnp.ones((3, 2))
    with pytest.raises(Exception, match="example"):
        _ = Lazy().init(0)
    model = Lazy().init(0, x)
    assert "x" in ptn.inspect(model, x).blobs and ptn.summary(model, x).flops == 12
    trainer = ptn.Trainer(model, optax.sgd(0.1), loss=nn.MSELoss())
    assert trainer.predict([(x, x[:, 0])]).tolist() == [2, 2, 2]
