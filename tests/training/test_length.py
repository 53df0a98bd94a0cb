"""Training by steps, and validating every so many of them."""

import functools
import itertools
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn


@functools.cache
def pushing():
    """On a batch of ones each step takes 1 from w, so the loss of step n is 1 - n."""
    model = nn.ModuleDict({"w": jnp.zeros(())})
    return ptn.Trainer(model, optax.sgd(1.0), objective=lambda m, x: m["w"] * x.mean())


ONES = np.ones(2, np.float32)


def test_an_endless_iterator_gives_up_only_the_batches_that_are_trained_on():
    counter = itertools.count()
    batches = (ONES for _ in counter)
    trainer, history = pushing().fit(batches, steps=7, validation=[ONES], validate_every=3)
    assert trainer.steps == next(counter) == 7
    assert history.steps == [3, 6, 7]
    assert history == {"loss": [-1, -4, -6], "val_loss": [-3, -6, -7]}
    assert history.plot().axes[1].lines[0].get_xdata().tolist() == [3, 6, 7]


@pytest.mark.parametrize("data", [np.ones(8, np.float32), [ONES] * 4], ids=["arrays", "list"])
@pytest.mark.parametrize(
    ("length", "entries"),
    [
        ({"steps": 10}, [4, 8, 10]),
        ({"steps": 8}, [4, 8]),
        ({"steps": 0}, []),
        ({"steps": 9, "validate_every": 6}, [6, 9]),
        ({"epochs": 2, "validate_every": 3}, [3, 6, 8]),
        ({"epochs": 2, "validate_every": 2}, [2, 4, 6, 8]),
        ({"epochs": 2}, [4, 8]),
    ],
)
def test_each_entry_has_the_mean_since_the_one_before(data, length, entries):
    batch_size = None if isinstance(data, list) else 2
    _, history = pushing().fit(data, batch_size=batch_size, **length)
    assert history.steps == entries
    spans = itertools.pairwise([0, *entries])
    assert history["loss"] == [-np.arange(start, stop).mean() for start, stop in spans]


def test_two_runs_by_steps_equal_one_over_the_same_shuffled_epochs():
    data = np.arange(8, dtype=np.float32) ** 2
    first, _ = pushing().fit(data, batch_size=2, steps=3)
    second, history = first.fit(data, batch_size=2, steps=5)
    _, whole = pushing().fit(data, batch_size=2, epochs=2)
    assert history.step_losses == whole.step_losses[3:]
    assert history.steps == [4, 8] and second.steps == 8


class Drawing:
    """A loader whose batches come from a generator that it may share, as PyTorch's loaders do."""

    def __init__(self, generator, batches, fail_after=None):
        self.generator, self.batches, self.fail_after = generator, batches, fail_after

    def __iter__(self):
        for _ in range(self.batches):
            if self.fail_after == 0:
                raise OSError("The share is gone.")
            self.fail_after = self.fail_after and self.fail_after - 1
            yield self.generator.random(2, np.float32)


@pytest.mark.parametrize("batches_per_epoch", [4, 10**9])
@pytest.mark.parametrize("fail_after", [2, 3, 4, 7])
def test_a_resumed_run_repeats_validations_between_the_same_batches(
    tmp_path, batches_per_epoch, fail_after
):
    def fit(fail_after=None, **options):
        generator = np.random.default_rng(0)
        data, validation = Drawing(generator, batches_per_epoch, fail_after), Drawing(generator, 2)
        return pushing().fit(data, steps=11, validation=validation, validate_every=3, **options)

    with pytest.raises(OSError, match="share"):
        fit(fail_after, checkpoint=tmp_path / "run")
    (trainer, history), (whole, expected) = fit(checkpoint=tmp_path / "run"), fit()
    assert ptn.tree_equal(trainer, whole)
    assert history == expected and history.steps == [3, 6, 9, 11]


def test_an_iterator_that_ends_too_soon_is_an_error_that_keeps_the_steps():
    with pytest.raises(ValueError, match="used up before the run's end") as caught:
        _ = pushing().fit(iter([ONES] * 3), steps=5)
    assert caught.value.trainer.steps == 3


def test_lengths_that_cannot_work_are_refused():
    with pytest.raises(TypeError, match="both epochs=3 and steps=5"):
        _ = pushing().fit([ONES], epochs=3, steps=5)
    with pytest.raises(ValueError, match="validate_every must be at least 1"):
        _ = pushing().fit([ONES], validate_every=0)
    with pytest.raises(ValueError, match="validation is an iterator"):
        _ = pushing().fit([ONES], steps=4, validate_every=2, validation=iter([ONES]))


def test_batches_of_ever_new_shapes_get_one_warning():
    batches = [np.ones(length, np.float32) for length in range(1, 12)]
    with pytest.warns(UserWarning, match=r"batch\[0\] was \(8,\) and is now \(9,\)") as caught:
        _ = pushing().fit(batches)
    assert len(caught) == 1


def test_a_history_that_was_pickled_without_the_newer_attributes_has_them():
    history = ptn.History()
    for name in vars(history).keys() - {"step_losses", "interrupted"}:
        delattr(history, name)
    history = pickle.loads(pickle.dumps(history))
    assert history.steps == history.retired == history.skipped == []
