"""`nn.functional` on the samples with which PyTorch tests its own functions."""

import functools
import inspect
import warnings

import jax
import pytest
import torch

from pytreenet.nn import functional as F

from .samples import Call, compare, run_all, spread, translated

with warnings.catch_warnings(action="ignore"):
    from torch.testing._internal.common_methods_invocations import op_db

# The samples that we refuse: the functions, the text of our error, and the reason.
REFUSALS = {
    ("batch_norm|instance_norm", "change in place"): "A function cannot update its arguments.",
    (".*_norm", "eps must be at least 0"): "A negative eps gives NaN for a small variance.",
    ("batch_norm", r"got \(0,\)"): "The input has no channel axis.",
    ("hinge_embedding_loss", "must be 1 or -1"): "The formula has no case for another target.",
}

# These samples have scores in the thousands, whose rounding in float32 shows after the softmax.
IN_FLOAT64 = {"multi_head_attention_forward"}


def functional_name(entry):
    names = [each.name for each in (entry, *entry.aliases)]
    return next((name[14:] for name in names if name.startswith("nn.functional.")), None)


ENTRIES = {
    f"{name}-{entry.variant_test_name}".rstrip("-"): entry
    for entry in op_db
    if (name := functional_name(entry)) and entry.supported_dtypes("cpu")
}


@functools.lru_cache(1)
def samples_of(key):
    entry, name = ENTRIES[key], key.partition("-")[0]
    dtypes = entry.supported_dtypes("cpu")
    dtype = next(each for each in (torch.float32, torch.complex64, torch.int64) if each in dtypes)
    if name in IN_FLOAT64:
        dtype = torch.float64
    torch.manual_seed(0)
    calls = []
    with warnings.catch_warnings(action="ignore"):
        samples = [*entry.sample_inputs("cpu", dtype, requires_grad=dtype.is_floating_point)]
        if name == "multi_head_attention_forward":  # With gradients it has only one sample.
            samples += entry.sample_inputs("cpu", dtype)
        for sample in samples:
            args = [sample.input, *sample.args]
            if name.startswith("embedding"):  # These samples have the table first.
                args[:2] = args[1], args[0]
            calls.append(Call(args, dict(sample.kwargs)))
    return calls


def without_chance(name, call):
    """Fix or switch off what a function would draw, unless drawing is all that it does."""
    args, kwargs = list(call.args), dict(call.kwargs)
    if name == "scaled_dot_product_attention":
        kwargs["dropout_p"] = 0.0
    if name == "multi_head_attention_forward":
        args[10] = 0.0  # This is dropout_p.
    if name.startswith("fractional") and kwargs.get("_random_samples") is None:
        rank = int(name[-2])
        kwargs["_random_samples"] = torch.rand(*(1, *args[0].shape)[-rank - 2 : -rank], rank)
    return Call(args, kwargs)


def after_log_softmax(ctc_loss, library):
    """PyTorch's gradient of `ctc_loss` is right only once it has passed through a log-softmax."""
    return lambda x, *args, **kwargs: ctc_loss(library.log_softmax(x, -1), *args, **kwargs)


def check(name, call):
    call = without_chance(name, call)
    theirs, function = getattr(torch.nn.functional, name), getattr(F, name)
    key = {"rng": 0} if "rng" in inspect.signature(function).parameters else {}

    if name == "ctc_loss":
        theirs, function = after_log_softmax(theirs, torch), after_log_softmax(function, jax.nn)
    if name == "one_hot":  # Ours gives floats, and needs the labels' values to count the classes.
        labels, options = translated(call.args[0]), call.kwargs
        assert function(labels, **options).tolist() == theirs(call.args[0], **options).tolist()
        return "passed"

    if name == "hinge_embedding_loss":  # Only a target that is known, and not traced, can raise.
        jax.eval_shape(lambda: function(*map(translated, call.args)))

    def ours(_, *args, **kwargs):
        return None, function(*args, **kwargs, **key)

    with jax.enable_x64(name in IN_FLOAT64 or call.kwargs.get("dtype") == torch.float64):
        return compare(theirs, ours, call)


@pytest.mark.parametrize("part", ["some", pytest.param("rest", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("key", ENTRIES)
def test_a_function_agrees_on_pytorchs_samples(key, part):
    some, rest = spread(samples_of(key), 3)
    name = key.partition("-")[0]
    run_all(name, some if part == "some" else rest, functools.partial(check, name), REFUSALS)
