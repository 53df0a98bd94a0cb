"""Running one of PyTorch's own test samples in both libraries."""

import collections
import dataclasses
import re
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils import _pytree as torch_tree

from pytreenet import nn

# Many samples differ only in their values, and so have the same program.
_programs = {}


@dataclasses.dataclass
class Call:
    """The arguments of one call, with PyTorch's objects in them."""

    args: list
    kwargs: dict

    def __str__(self):
        def brief(x):
            return f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else x

        return str(torch_tree.tree_map(brief, (self.args, self.kwargs)))


def translated(value):
    """Our counterpart of a constructor's argument, or of a function's that is no tensor."""
    if isinstance(value, torch.Tensor):
        return value.detach().numpy().copy()
    if isinstance(value, torch.nn.LinearCrossEntropyOptions):
        return nn.LinearCrossEntropyOptions(**dataclasses.asdict(value))
    if isinstance(value, torch.nn.PairwiseDistance):
        return nn.PairwiseDistance(value.norm, value.eps, value.keepdim)
    if isinstance(value, torch.nn.LayerNorm):
        return nn.LayerNorm(value.normalized_shape, value.eps)
    if isinstance(value, torch.nn.TransformerEncoderLayer):
        attention = value.self_attn
        sizes = attention.embed_dim, attention.num_heads, value.linear1.out_features
        options = value.dropout.p, translated(value.activation), value.norm1.eps
        flags = attention.batch_first, value.norm_first, value.linear1.bias is not None
        return nn.TransformerEncoderLayer(*sizes, *options, *flags)
    if isinstance(value, torch.Size):
        return tuple(value)
    if callable(value) and value is getattr(torch.nn.functional, value.__name__, None):
        return getattr(nn.functional, value.__name__)
    return value


def _assert_close(ours, theirs, what):
    theirs = theirs.detach().numpy()
    assert ours.shape == theirs.shape, f"{what}: shape {ours.shape} against {theirs.shape}"
    assert ours.dtype.kind == theirs.dtype.kind, f"{what}: {ours.dtype} against {theirs.dtype}"
    # The samples have values up to 9, so sums reach thousands, and cancel to near zero.
    largest = np.abs(theirs[np.isfinite(theirs)].astype(complex)).max(initial=0)
    np.testing.assert_allclose(ours, theirs, 1e-4, max(1e-4, 1e-5 * largest), err_msg=what)


def compare(theirs: Callable, ours: Callable, call: Call, layer=None):
    """Compare the outputs and gradients of `theirs(*args)` and `ours(layer, *args)`.

    `ours` returns the next layer and the output. If there is a layer, the parameters' gradients and
    the state are compared too. If PyTorch draws random numbers, only the shapes can be.
    """
    leaves, structure = torch_tree.tree_flatten((call.args, call.kwargs))
    # One tensor may come at several places, as in self-attention.
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}
    copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors.values()]
    arrays = [translated(x) for x in copies]
    varied = [place for place, x in enumerate(copies) if x.requires_grad]

    def arguments(values, convert):
        by_id = dict(zip(tensors, values, strict=True))
        filled = [by_id[id(x)] if id(x) in by_id else convert(x) for x in leaves]
        return torch_tree.tree_unflatten(filled, structure)

    seed = torch.get_rng_state()
    with warnings.catch_warnings(action="ignore"):
        # A function with `inplace=True` may not overwrite a tensor whose gradient we want.
        args, kwargs = arguments([x.clone() for x in copies], lambda x: x)
        wanted = [y for y in torch_tree.tree_leaves(theirs(*args, **kwargs)) if y is not None]
        has_drawn = not torch.equal(seed, torch.get_rng_state())
        cotangents = [torch.randn_like(y) if y.requires_grad else None for y in wanted]
        pairs = [(y, c) for y, c in zip(wanted, cotangents, strict=True) if c is not None]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))

    def run(layer, arrays, cotangents):
        def total(layer, some):
            values = dict(enumerate(arrays)) | dict(zip(varied, some, strict=True))
            args, kwargs = arguments(values.values(), translated)
            layer, output = ours(layer, *args, **kwargs)
            outputs = jax.tree.leaves(output)
            assert [y.shape for y in outputs] == [y.shape for y in wanted], "shapes"
            products = zip(outputs, cotangents, strict=True)
            loss = sum((y * c.conj()).real.sum() for y, c in products if c is not None)
            return jnp.asarray(loss, float), (layer, outputs)

        return jax.grad(total, (0, 1), has_aux=True)(layer, [arrays[place] for place in varied])

    inputs = layer, arrays, [translated(c) for c in cotangents]
    if has_drawn:
        jax.eval_shape(run, *inputs)
        return "random"
    places = [list(tensors).index(id(x)) if id(x) in tensors else repr(x) for x in leaves]
    kind = type(theirs) if layer is not None else theirs
    key = kind, jax.tree.structure(inputs), str((call, places, varied))
    key += tuple(x.shape for x in jax.tree.leaves(inputs))
    if key not in _programs:
        _programs[key] = _compile(run, inputs)
    program, structure_out = _programs[key]
    results = program(*jax.tree.leaves(inputs))
    (layer_gradient, gradients), (after, outputs) = jax.tree.unflatten(structure_out, results)

    for output, expected in zip(outputs, wanted, strict=True):
        _assert_close(np.asarray(output), expected, "output")
    for gradient, place in zip(gradients, varied, strict=True):
        _assert_close(np.conj(gradient), _gradient(copies[place]), f"gradient of tensor {place}")
    if layer is not None:
        for name, parameter in theirs.named_parameters():
            gradient = np.asarray(layer_gradient.get_parameter(name))
            _assert_close(gradient, _gradient(parameter), f"gradient of {name}")
        state = after.state_dict()
        assert list(state) == list(theirs.state_dict())
        for name, value in theirs.state_dict().items():
            _assert_close(np.asarray(state[name]), value, name)
    return "passed"


def _compile(function, inputs):
    """A program on flat lists, which a layer's two modes can share, and its result's structure."""
    leaves, structure = jax.tree.flatten(inputs)
    found = []

    def flat(*leaves):
        results, structure_out = jax.tree.flatten(function(*jax.tree.unflatten(structure, leaves)))
        found.append(structure_out)
        return results

    lowered = jax.jit(flat, keep_unused=True).lower(*leaves)
    text = lowered.as_text()
    if text not in _programs:
        # These programs run for microseconds, so optimising them would only cost time.
        _programs[text] = lowered.compile({"xla_backend_optimization_level": 0})
    return _programs[text], found[0]


def _gradient(tensor):
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense()


def spread(samples, count):
    """Split the samples into `count` that lie evenly over the list, and the rest."""
    chosen = {len(samples) * (2 * part + 1) // (2 * count) for part in range(count)}
    some = [each for place, each in enumerate(samples) if place in chosen]
    return some, [each for place, each in enumerate(samples) if place not in chosen]


def run_all(name, samples, check, refusals):
    """Check each sample, print the counts, and fail with a list of all that went wrong.

    `refusals` maps a pattern of names and a pattern of our error's text to the reason for it.
    """
    counts, failures = collections.Counter(), []
    for sample in samples:
        try:
            counts[check(sample)] += 1
        except Exception as error:
            is_listed = isinstance(error, TypeError | ValueError) and any(
                re.fullmatch(names, name) and re.search(text, str(error))
                for names, text in refusals
            )
            counts["refused" if is_listed else "failed"] += 1
            if not is_listed:
                message = " ".join(str(error).split())[:400]
                failures.append(
                    f"{' '.join(str(sample).split())}\n    {type(error).__name__}: {message}"
                )
    _programs.clear()
    print(f"Samples of {name}:", dict(counts))
    assert not failures, f"{len(failures)} failed:\n" + "\n".join(failures)
