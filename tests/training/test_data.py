"""Data as people have it: each form gives NumPy's own result, or a message that names the cause."""

import collections
import decimal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F
from pytreenet.training.metrics import accuracy

WEIGHT, BIAS = np.array([[0.5, -0.01, 2], [-0.3, 0.02, 1]]), np.array([0.1, -0.2])
LINEAR = nn.Linear(3, 2).load_state_dict({"weight": WEIGHT, "bias": BIAS})
CLASSIFIER = ptn.Trainer(LINEAR, optax.sgd(0.01), loss=F.cross_entropy)

# Whole numbers, so that every dtype holds them. The last column can be a bool.
XS = np.array([[1, 200, 0], [4, 30, 1], [0, 255, 1], [7, 2, 0], [3, 130, 1], [2, 9, 0]], float)
YS = np.array([0, 1, 1, 0, 0, 1])
FRAME = pd.DataFrame(XS, columns=["age", "size", "sold"], index=[4, 0, 5, 2, 1, 3])
LABELS = pd.Series(YS, FRAME.index)
SECOND = np.arange(6) == 1

LOGITS = XS @ WEIGHT.T + BIAS
CHANCES = np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True)
LOSS = -np.log(CHANCES[np.arange(6), YS]).mean()
NEXT_WEIGHT = WEIGHT - 0.01 * (CHANCES - np.eye(2)[YS]).T @ XS / 6

USES = {
    "fit": lambda xs, ys: CLASSIFIER.fit((xs, ys)),
    "loader": lambda xs, ys: CLASSIFIER.fit([(xs, ys)]),
    "validation": lambda xs, ys: CLASSIFIER.fit((XS, YS), validation=(xs, ys)),
    "evaluate": lambda xs, ys: CLASSIFIER.evaluate((xs, ys)),
    "step": lambda xs, ys: CLASSIFIER.step(xs, ys),
}


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


CLEAN = {
    "float64 and int64": (XS, YS),
    "big-endian, strided": (np.asfortranarray(XS).astype(">f8"), np.repeat(YS, 2)[::2]),
    "long double": (XS.astype(np.longdouble), YS.astype(np.uint64)),
    "uint8": (XS.astype(np.uint8), YS.astype(np.uint8)),
    "lists": (XS.tolist(), YS.tolist()),
    "rows as tuples": ([*map(tuple, XS)], list(YS)),
    "nothing masked": (np.ma.masked_invalid(XS), YS),
    "shuffled index": (FRAME, LABELS),
    "unrelated indexes": (FRAME, LABELS.set_axis(range(10, 16))),
    "repeated index": (FRAME.set_axis([0, 1, 2] * 2), LABELS.set_axis([0, 1, 2] * 2)),
    "bool column": (FRAME.astype({"sold": bool}), LABELS),
    "nullable": (FRAME.astype({"age": "Int64", "sold": "boolean"}), LABELS.astype("Int8")),
    "categorical": (FRAME.astype({"size": "category"}), LABELS.astype(pd.CategoricalDtype([1, 0]))),
    "objects": (FRAME.astype(object), LABELS.astype(object)),
    "a column of rows": (pd.Series(list(XS), FRAME.index), LABELS),
    "a column named items": (FRAME.astype(object).rename(columns={"age": "items"}), LABELS),
}


@pytest.mark.parametrize("form", CLEAN)
def test_every_form_of_the_same_numbers_gives_the_same_results(form):
    xs, ys = CLEAN[form]
    for data in ((xs, ys), [(xs, ys)]):
        trainer, history = CLASSIFIER.fit(data)
        close(history["loss"], [LOSS])
        close(trainer.model.weight, NEXT_WEIGHT)
    trainer, loss = CLASSIFIER.step(xs, ys)
    close(loss, LOSS)
    close(trainer.model.weight, NEXT_WEIGHT)
    scores = CLASSIFIER.evaluate((xs, ys), batch_size=3, metrics="accuracy")
    close([scores["loss"], scores["accuracy"]], [LOSS, np.mean(LOGITS.argmax(1) == YS)])
    close(CLASSIFIER.predict(xs, batch_size=3), LOGITS)


BAD_INPUTS = {
    "text column": (FRAME.assign(size=list("abcabc")), r"\['size'\] holds text"),
    "digits as text": (FRAME.astype({"size": str}), r"\['size'\] holds text"),
    "dates": (FRAME.assign(age=pd.Timestamp(0)), r"\['age'\] has dtype datetime64"),
    "durations": (XS.astype("m8[s]"), "has dtype timedelta64"),
    "decimals": (FRAME.assign(age=decimal.Decimal(1)), r"\['age'\] holds a Decimal"),
    "NA": (
        FRAME.assign(sold=pd.array([True, None] * 3)),
        r"\['sold'\] has a missing value, <NA>",
    ),
    "None": (np.where(XS == 30, None, XS), "has a missing value, None"),
    "masked": (np.ma.masked_equal(XS, 30), "has masked values"),
    "ragged": (pd.Series([[1, 2, 3], [1]] * 3, FRAME.index), "rows of unequal length"),
    "too large": (XS * 1e39, "does not fit in float32"),
    "a column short": (FRAME[["age", "size"]], r"3.*\(6, 2\)"),
}


@pytest.mark.parametrize("form", BAD_INPUTS)
def test_inputs_that_cannot_be_used_get_their_cause_named(form):
    xs, message = BAD_INPUTS[form]
    for use in [*USES.values(), lambda xs, ys: CLASSIFIER.predict(xs)]:
        with pytest.raises((TypeError, ValueError), match=message):
            use(xs, LABELS)


BAD_LABELS = {
    "column": (YS[:, None], r"got \(6, 1\).*squeeze"),
    "table of one column": (LABELS.to_frame(), r"got \(6, 1\).*squeeze"),
    "floats": (YS * 1.0, r"must be integers.*astype\(int\)"),
    "bools": (LABELS > 0, r"must be integers.*astype\(int\)"),
    "dummies": (pd.get_dummies(LABELS), "one-hot.*argmax"),
    "names": (LABELS.map({0: "cat", 1: "dog"}).astype("category"), "holds text.*factorize"),
    "counted from one": (LABELS + 1, "label 2 is out of range"),
    "code of a missing category": (
        LABELS.mask(SECOND).astype("category").cat.codes,
        "label -1 is out of range",
    ),
    "too large": (YS + 2**32, "does not fit in int32"),
}


@pytest.mark.parametrize("form", BAD_LABELS)
def test_labels_that_cannot_be_used_get_their_cause_named(form):
    ys, message = BAD_LABELS[form]
    for use in USES.values():
        with pytest.raises((TypeError, ValueError), match=message):
            use(FRAME, ys)


@pytest.mark.parametrize("use", ["fit", "loader", "validation", "evaluate", "step"])
def test_rows_that_pandas_would_pair_otherwise_are_refused(use):
    with pytest.raises(ValueError, match=r"\[0\] and .*\[1\] have one index in different orders"):
        USES[use](FRAME, LABELS.sort_index())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (list(zip(XS, YS, strict=True)), "whole batches. Stack single examples"),
        ((XS, tuple(YS)), r"data\[1\]\[0\] is a scalar.*an array or a list"),
        ([XS, YS], r"Pass \(xs, ys\)"),
        (FRAME.assign(label=LABELS), r"Pass \(xs, ys\)"),
        ({"x": XS, "y": YS}, "objective="),
        ({"x": XS, "file": list("abcdef")}, r"data\['file'\] holds text"),
        ((scipy.sparse.csr_matrix(XS), YS), r"data\[0\] is a sparse matrix.*toarray"),
    ],
)
def test_data_in_the_wrong_arrangement_is_told_the_right_one(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        _ = CLASSIFIER.fit(data)


def test_dict_batches_reach_an_objective_or_a_model_by_key():
    class ByKey(ptn.Module):
        linear: ptn.Module

        def forward(self, batch):
            return self.linear(batch["x"])

    trainer = ptn.Trainer(
        ByKey(LINEAR), optax.sgd(0.01), objective=lambda m, b: F.cross_entropy(m(b), b["y"])
    )
    batch = {"y": LABELS, "x": FRAME.astype({"sold": bool})}
    for data in (batch, [batch], collections.UserDict(batch), [collections.UserDict(batch)]):
        close(trainer.fit(data)[0].model.linear.weight, NEXT_WEIGHT)
        close(trainer.evaluate(data)["loss"], LOSS)
        close(trainer.predict(data), LOGITS)
    close(trainer.step(batch)[1], LOSS)
    for kind in (dict, collections.UserDict):
        with pytest.raises(ValueError, match="different orders"):
            _ = trainer.fit(kind(batch, y=LABELS.sort_index()))


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        (F.mse_loss, lambda z: (z - YS) ** 2),
        (F.binary_cross_entropy_with_logits, lambda z: np.logaddexp(0, z) - YS * z),
    ],
)
def test_one_output_takes_a_column_of_any_dtype_and_never_broadcasts_a_row(loss, formula):
    model = nn.Linear(3, 1).load_state_dict({"weight": WEIGHT[:1], "bias": BIAS[:1]})
    trainer = ptn.Trainer(model, optax.sgd(0), loss=loss)
    for dtype in (float, bool, "Int64"):
        scores = trainer.evaluate((FRAME, LABELS.astype(dtype).to_frame()))
        close(scores["loss"], formula(LOGITS[:, 0]).mean())
    with pytest.raises(ValueError, match=r"\(6, 1\), got \(6,\).*reshape"):
        _ = trainer.fit((FRAME, LABELS))


def test_uint8_images_never_wrap_around():
    images = np.random.default_rng(0).integers(100, 256, (4, 1, 4, 6), np.uint8)
    conv = nn.Conv2d(1, 1, 1).load_state_dict({"weight": [[[[2]]]], "bias": [-600]})
    trainer = ptn.Trainer(nn.Sequential(nn.AvgPool2d(2), conv), optax.sgd(0), loss=F.mse_loss)
    expected = 2 * images.reshape(4, 1, 2, 2, 3, 2).mean((3, 5)) - 600
    targets = images[:, :, :2, :3]
    close(trainer.predict(images), expected)
    close(trainer.fit((images, targets))[1]["loss"], [np.mean((expected - targets) ** 2)])


@pytest.mark.parametrize("dtype", [float, "Float64"])
def test_a_nan_stops_fit_and_elsewhere_spoils_just_what_depends_on_it(dtype):
    xs = FRAME.assign(size=FRAME["size"].astype(dtype).mask(SECOND))
    with pytest.raises(ptn.NonFiniteError, match="batch is not finite"):
        _ = CLASSIFIER.fit((xs, LABELS))
    close(CLASSIFIER.predict(xs), np.where(SECOND[:, None], np.nan, LOGITS))
    with pytest.warns(UserWarning, match="data holds NaN"):
        scores = CLASSIFIER.evaluate((xs, LABELS), batch_size=3, metrics="accuracy")
    assert np.isnan([scores["loss"], scores["accuracy"]]).all()


def test_accuracy_never_counts_a_nan_as_an_answer():
    logits, nan = jnp.array([[np.nan, 0], [0, 1]]), jnp.array([np.nan, 1])
    for output, target in [(logits, jnp.eye(2)), (nan, jnp.arange(2)), (jnp.eye(2), nan)]:
        assert np.isnan(jax.jit(accuracy)(output, target))
    assert jax.jit(accuracy)(logits, jnp.array([-100, 1])) == 1


def test_labels_in_a_list_are_checked_by_step():
    with pytest.raises(ValueError, match="label 9 is out of range"):
        _ = CLASSIFIER.step(XS[:2], [0, 9])


def test_a_users_loss_that_compares_every_output_with_every_target_is_refused():
    model, ys = nn.Linear(XS.shape[1], 1).init(0), np.float32(YS)

    def step(loss):
        return ptn.Trainer(model, optax.sgd(0.1), loss=loss).step(XS, ys)[1]

    with jax.numpy_rank_promotion("allow"), pytest.raises(ValueError, match="every output"):
        step(lambda output, y: ((output - y) ** 2).mean())
    right = step(lambda output, y: ((output[:, 0] - y) ** 2).mean())
    assert right == pytest.approx(float(((model(XS)[:, 0] - ys) ** 2).mean()))
