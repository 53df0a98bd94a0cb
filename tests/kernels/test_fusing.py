"""When a step takes up the offer of the step before it, and that offers hold on to nothing."""

import contextlib
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import kernels
from pytreenet.kernels import fusing
from pytreenet.nn import functional as F

pytestmark = pytest.mark.usefixtures("compiled")

X = np.array([[-1, 2, 3], [4, -5, 6]], "f")


def doubled(x):
    """Its offer is wrong on purpose, by a factor of 5, which shows whether it was taken."""
    return fusing.offer(2 * x, relu=lambda: 10 * jnp.maximum(x, 0))


def chain(x):
    return F.relu(doubled(x))


def slope(f):
    return lambda x: jax.grad(lambda x: f(x).sum())(x) * x


def scanned(f):
    return lambda x: jax.lax.scan(lambda _, row: (None, f(row)), None, x)[1]


STAGED = {
    "jit": jax.jit,
    "jit of grad": lambda f: jax.jit(slope(f)),
    "grad of jit": lambda f: slope(jax.jit(f)),
    "jit of vmap of grad": lambda f: jax.jit(jax.vmap(slope(f))),
    "grad of scan": lambda f: slope(scanned(f)),
    "grad of checkpoint": lambda f: slope(jax.checkpoint(f)),
}


@pytest.mark.parametrize("name", STAGED)
def test_a_staged_step_takes_the_offer_and_leaks_no_tracer(name):
    inputs = []

    def watched(x):
        inputs.append(weakref.ref(x))
        return chain(x)

    with jax.checking_leaks():
        np.testing.assert_array_equal(STAGED[name](watched)(X), 10 * np.maximum(X, 0))
    gc.collect()
    assert inputs and all(x() is None for x in inputs)


def test_traces_that_raised_an_error_do_not_pile_up():
    inputs = []

    def failing(x):
        inputs.append(weakref.ref(x))
        raise KeyError(doubled(x).sum().shape)

    for _ in range(100):
        with contextlib.suppress(KeyError):
            jax.jit(failing)(X)
    gc.collect()
    assert len(inputs) == 100 and all(x() is None for x in inputs[:50])


def test_an_offer_waits_while_other_branches_make_theirs():
    def branches(x):
        return sum(map(F.relu, [doubled(x) for _ in range(8)]))

    np.testing.assert_array_equal(jax.jit(branches)(X), 80 * np.maximum(X, 0))


@pytest.mark.parametrize("transform", [lambda f: f, slope, jax.vmap], ids=["call", "grad", "vmap"])
def test_an_eager_step_does_not_repeat_the_work(transform):
    np.testing.assert_array_equal(transform(chain)(jnp.asarray(X)), 2 * np.maximum(X, 0))


def test_the_jax_back_end_makes_no_offer():
    with kernels.use_backend("jax"):
        np.testing.assert_array_equal(jax.jit(chain)(X), 2 * np.maximum(X, 0))


def test_an_offer_does_not_cross_into_another_transform():
    def run(x):
        y = doubled(x)
        return jax.checkpoint(lambda: F.relu(y))()

    np.testing.assert_array_equal(jax.jit(run)(X), 2 * np.maximum(X, 0))


def test_the_first_result_keeps_its_value_for_other_readers():
    before, _ = jax.jit(lambda x: (y := doubled(x), F.relu(y)))(X)
    np.testing.assert_array_equal(before, 2 * X)


@pytest.mark.parametrize("setting", [lambda: kernels.use_backend("jax"), jax.enable_x64])
def test_an_offer_does_not_cross_into_another_setting(setting):
    def run(x):
        y = doubled(x)
        with setting():
            return F.relu(y)

    np.testing.assert_array_equal(jax.jit(run)(X), 2 * np.maximum(X, 0))
