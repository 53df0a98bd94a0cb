"""A resumed run is the same run, or `fit` says that it is not."""

import functools
import random
import shutil
import tracemalloc
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F
from pytreenet.training import checksums

XS = np.random.default_rng(0).normal(size=(12, 1)).astype(np.float32)
YS = 2 * XS + 1
MODEL = nn.Linear(1, 1).init(0)


@functools.cache
def start():
    return ptn.Trainer(MODEL, optax.sgd(0.1), loss=F.mse_loss)


def batches(size=2, ys=YS):
    return [(XS[i : i + size], ys[i : i + size]) for i in range(0, 12, size)]


class Loader:
    """Gives `of_epoch(epoch)` in each epoch, and Ctrl-C in place of batch number `stop`."""

    def __init__(self, of_epoch, stop=None):
        self.of_epoch, self.stop, self.epoch, self.given = of_epoch, stop, -1, 0

    def __iter__(self):
        self.epoch += 1
        for batch in self.of_epoch(self.epoch):
            if self.given == self.stop:
                raise KeyboardInterrupt
            self.given += 1
            yield batch


def fixed_first(epoch):
    first, *others = batches()
    return [first, *random.Random(epoch).sample(others, 5)]


def alike_at_first(epoch):
    return batches() if epoch < 2 else batches()[::-1]


def assert_same(first, second):
    assert ptn.tree_equal(first[0], second[0])
    assert first[1] == second[1] and first[1].step_losses == second[1].step_losses


def resume_with_warning(text, trainer, data, path, **options):
    with pytest.warns(UserWarning, match=text) as caught:
        result = trainer.fit(data, epochs=3, checkpoint=path, **options)
    assert [each.filename for each in caught] == [__file__]
    return result


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


# Loaders


@pytest.mark.parametrize("of_epoch", [fixed_first, alike_at_first])
@pytest.mark.parametrize("stop", [12, 15])
def test_a_loader_whose_epochs_begin_alike_resumes_to_the_same_bits(path, of_epoch, stop):
    _ = start().fit(Loader(of_epoch, stop), epochs=4, checkpoint=path)
    resumed = start().fit(Loader(of_epoch), epochs=4, checkpoint=path)
    assert_same(resumed, start().fit(Loader(of_epoch), epochs=4))


@pytest.mark.parametrize("wrap", [list, lambda items: Loader(lambda _: items)])
@pytest.mark.parametrize("other", [batches(ys=-YS), batches(3), batches()[:5]])
def test_an_unshuffled_loader_of_other_batches_warns(path, wrap, other):
    _ = start().fit(wrap(batches()), epochs=2, checkpoint=path)
    with pytest.warns(UserWarning, match="loader"):
        _ = start().fit(wrap(other), epochs=3, checkpoint=path)


@pytest.mark.parametrize("seed", range(12))
def test_a_change_warns_if_and_only_if_the_run_has_trained_on_that_batch(path, seed):
    rng = random.Random(seed)
    stop, changed = rng.randrange(1, 18), rng.randrange(18)
    kind = rng.choice([np.asarray, jnp.asarray])

    def other(epoch):
        given = jax.tree.map(kind, fixed_first(epoch))
        if epoch == changed // 6:
            x, y = given[changed % 6]
            given[changed % 6] = x, y + np.array([[0], [1]], np.float32)
        return given

    _ = start().fit(Loader(fixed_first, stop), epochs=3, checkpoint=path)
    if changed < stop:
        resume_with_warning("does not give the batches", start(), Loader(other), path)
    else:
        resumed = start().fit(Loader(other), epochs=3, checkpoint=path)
        assert_same(resumed, start().fit(Loader(other), epochs=3))


def test_a_loader_of_another_length_warns_in_its_first_epoch(path):
    class Sized(Loader):
        def __len__(self):
            return len(self.of_epoch(0))

    _ = start().fit(Sized(lambda _: batches(), stop=2), checkpoint=path)
    resume_with_warning("the loader's length", start(), batches()[:4], path)


def test_a_run_without_a_checkpoint_takes_no_checksum(monkeypatch):
    for name in ("of_batch", "of_array", "of_function"):
        monkeypatch.delattr(checksums, name)
    assert start().fit(batches(), validation=batches())[0].steps == 6


def test_an_older_file_gains_a_record_when_it_goes_on(path):
    model = nn.ModuleDict({"w": jnp.zeros(())})
    shutil.copy(Path(__file__).parent / "data" / "version1-run.safetensors", path)

    def trainer(rate):
        return ptn.Trainer(model, optax.sgd(rate, 0.5), objective=lambda m, x: m["w"] * x[0])

    _ = trainer(1.0).fit(np.ones(4), epochs=2, batch_size=1, checkpoint=path)
    resume_with_warning("the optax rule", trainer(0.5), np.ones(4), path, batch_size=1)


def test_an_ensemble_resumes_whatever_its_callback_put_in_the_history(path):
    def log(trainer, history):
        history.update(phase=["warm"], best=0.5)

    model = nn.Ensemble(nn.Linear(1, 1), 2).init(0)
    trainer = ptn.Trainer(model, optax.sgd(0.1), loss=F.mse_loss)
    _ = trainer.fit(batches(), checkpoint=path, callback=log)
    _, history = trainer.fit(batches(), epochs=2, checkpoint=path)
    assert (history["phase"], history["best"], history["loss"][0].shape) == (["warm"], 0.5, (2,))


# The trainer


def edited(trainer):
    return trainer.replace(model=trainer.model.with_arrays({"bias": jnp.full(1, 5.0)}))


@pytest.mark.parametrize("stop", [0, 4, None])
def test_an_edit_of_the_returned_trainer_warns_and_the_trainer_itself_does_not(path, stop):
    trainer, _ = start().fit(Loader(fixed_first, stop), checkpoint=path)
    expected = start().fit(Loader(fixed_first), epochs=3)
    resumed = resume_with_warning("edit is dropped", edited(trainer), Loader(fixed_first), path)
    assert_same(resumed, expected)
    assert trainer.fit(Loader(fixed_first), epochs=4, checkpoint=path)[0].steps == 24


def test_an_edit_warns_after_the_file_has_moved_on(path):
    trainer, _ = start().fit(batches(), checkpoint=path)
    _ = start().fit(batches(), epochs=2, checkpoint=path)
    resume_with_warning("edit is dropped", edited(trainer), batches(), path)


def test_the_trainer_of_a_stopped_run_on_arrays_goes_on_without_a_warning(path):
    def ctrl_c(*args):
        raise KeyboardInterrupt

    options = {"epochs": 2, "batch_size": 2, "checkpoint": path}
    trainer, _ = start().fit((XS, YS), callback=ctrl_c, **options)
    assert trainer.place.any()
    assert_same(trainer.fit((XS, YS), **options), start().fit((XS, YS), epochs=2, batch_size=2))


# Settings


@pytest.mark.parametrize(
    ("name", "tx", "options"),
    [
        ("the optax rule", optax.sgd(0.2), {"loss": F.mse_loss}),
        ("the loss", optax.sgd(0.1), {"loss": F.l1_loss}),
        ("accumulate", optax.sgd(0.1), {"loss": F.mse_loss, "accumulate": 2}),
    ],
)
def test_another_setting_of_the_trainer_warns_once(path, name, tx, options):
    _ = start().fit(batches(), checkpoint=path)
    other = ptn.Trainer(MODEL, tx, **options)
    resume_with_warning(f"differs from this one in {name}, so", other, batches(), path)
    assert other.fit(batches(), epochs=4, checkpoint=path)[0].steps == 24


def test_a_run_that_took_no_step_may_go_on_with_anything(path):
    other = ptn.Trainer(MODEL, optax.sgd(0.5), loss=F.l1_loss)
    _ = other.fit(Loader(lambda _: batches(3), stop=0), checkpoint=path)
    assert_same(start().fit(batches(), checkpoint=path), start().fit(batches()))


def test_swapped_columns_warn(path):
    _ = start().fit((XS, YS), batch_size=2, checkpoint=path)
    resume_with_warning(r"data\[0\] and data\[1\]", start(), (YS, XS), path, batch_size=2)


@pytest.mark.parametrize(
    ("before", "stop", "after"),
    [
        ({"error": F.l1_loss}, None, {"error": F.mse_loss}),
        ({"error": F.l1_loss}, None, None),
        (None, 8, {"error": F.l1_loss}),
    ],
)
def test_metrics_that_would_give_a_misleading_history_warn(path, before, stop, after):
    _ = start().fit(Loader(fixed_first, stop), epochs=2, metrics=before, checkpoint=path)
    resume_with_warning("the metric 'error'", start(), Loader(fixed_first), path, metrics=after)


@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((XS[:2], YS[:2]), (XS[:2], -YS[:2])),
        ((XS[:2], YS[:2]), None),
        (batches(), [*batches()[:5], batches(ys=-YS)[5]]),
    ],
)
def test_other_validation_data_warns(path, epochs, before, after):
    _ = start().fit(batches(), epochs=epochs, validation=before, checkpoint=path)
    resume_with_warning("validation", start(), batches(), path, validation=after)


def shuffling(seed):
    rng = np.random.default_rng(seed)
    return Loader(lambda _: [(XS[rows], YS[rows]) for rows in rng.permutation(12).reshape(6, 2)])


def test_a_validation_loader_that_shuffles_catches_up_and_needs_no_seed(path):
    def fit(seed, **options):
        return start().fit((XS, YS), batch_size=2, validation=shuffling(seed), **options)

    fit(0, epochs=2, checkpoint=path)
    assert_same(fit(0, epochs=4, checkpoint=path), fit(0, epochs=4))
    assert len(fit(1, epochs=6, checkpoint=path)[1]["val_loss"]) == 6


def scaled_loss(scale):
    calls = 0

    def loss(output, target):
        nonlocal calls
        calls += 1
        return scale * (output - target)

    return loss


@pytest.mark.parametrize(
    "make",
    [
        scaled_loss,
        lambda number: functools.partial(F.cross_entropy, label_smoothing=number),
        lambda number: optax.adam(1e-3, b2=number).update,
        lambda number: optax.adamw(optax.cosine_decay_schedule(1.0, int(100 * number))).update,
        lambda number: optax.chain(optax.clip(number), optax.sgd(0.1)).update,
        lambda number: optax.MultiSteps(optax.sgd(number), 2).update,
        lambda number: optax.partition({"all": optax.sgd(number)}, {"w": "all"}).update,
    ],
)
def test_functions_are_told_apart_by_the_numbers_that_made_them(make):
    first, same, other = (checksums.of_function(make(number)) for number in (0.5, 0.5, 0.25))
    assert first == same != other


def test_calling_a_function_does_not_change_its_checksum():
    loss = scaled_loss(0.5)
    before = checksums.of_function(loss)
    assert loss(3, 1) == 1 and checksums.of_function(loss) == before


# Checksums of arrays


def crc_by_hand(array):
    header = f"{array.dtype.name}{list(array.shape)}".encode()
    return zlib.crc32(header + array.tobytes())


@pytest.mark.parametrize("seed", range(12))
def test_any_view_has_the_checksum_of_its_copy_in_the_dtype_of_a_batch(monkeypatch, seed):
    monkeypatch.setattr("pytreenet._base.arrays._ELEMENTS_PER_PIECE", 7)
    rng = np.random.default_rng(seed)
    dtypes = [("f8", "f4"), ("i8", "i4"), (">f4", "f4"), ("c16", "c8"), ("?", "?")]
    stored, used = [*dtypes, (jnp.bfloat16, jnp.bfloat16)][seed % 6]
    array = (9 * rng.normal(size=rng.integers(1, 6, rng.integers(1, 5)))).astype(stored)
    views = array, array.T, array[::-2], array[:0], np.broadcast_to(array, (3, *array.shape))
    for view in (*views, array.flat[:1].reshape(())):
        assert checksums.of_array(view) == crc_by_hand(view.astype(used))


@pytest.mark.parametrize("shape", [(2**13, 2**10), (1, 2**23)])
def test_a_checksum_copies_only_a_piece_of_an_array(shape):
    view = np.broadcast_to(np.float64(1), shape)  # A copy would take 64 MiB.
    tracemalloc.start()
    try:
        checksums.of_array(view)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_a_sample_of_a_large_batch_reaches_every_example_and_channel_on_any_device():
    images = np.zeros((8, 64, 64, 3), np.float32)
    usual = checksums.of_batch((images,))
    for example, channel in np.ndindex(8, 3):
        changed = images.copy()
        changed[example, :, :, channel] = 1
        on_device = checksums.of_batch((jnp.asarray(changed),))
        assert usual != checksums.of_batch((np.asfortranarray(changed),)) == on_device
