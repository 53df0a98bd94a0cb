"""Capturing both directions of a `torch.autograd.Function`.

`torch.export` keeps only its `forward`, so a reversed or a straight-through gradient would be lost.
While we capture, `apply` also runs `backward` on blank gradients, between marks.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from pytreenet.interop.importing.marks import Marks


class _Context(torch.autograd.function.FunctionCtx):  # type: ignore[misc]
    to_save: tuple[Any, ...] = ()
    dirty_tensors: tuple[Any, ...] = ()
    non_differentiable: tuple[Any, ...] = ()

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(map(_is_differentiable, args))

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


@contextlib.contextmanager
def capturing_gradients(marks: Marks) -> Iterator[None]:
    # We replace the method to which `Function.apply` hands over. Replacing that one would miss
    # code that has kept it under another name, as in `reverse = Reverse.apply`.
    base, thread = Function.__base__, threading.get_ident()

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or cls.__module__.startswith("torch._"):
            return super(base, cls).apply(*args, **kwargs)
        if cls is CheckpointFunction:
            function, _, *inputs = args
            return function(*inputs)
        with marks.hidden():
            return _apply(marks, cls, (*args, *kwargs.values()))

    with mock.patch.object(base, "apply", classmethod(apply), create=True):
        yield


def _apply(marks: Marks, cls: Any, args: tuple[Any, ...]) -> Any:
    context = _Context(args)
    marks.add("forward", [arg for arg in args if _is_differentiable(arg)])
    if cls.setup_context is Function.setup_context:
        result = cls.forward(context, *args)
    else:
        result = cls.forward(*args)
        cls.setup_context(context, args, result)
    outputs = result if isinstance(result, tuple) else (result,)
    tensors = [output for output in outputs if isinstance(output, torch.Tensor)]
    blanks = [torch.empty_like(x) if isinstance(x, torch.Tensor) else None for x in outputs]
    marks.add("backward", (tensors, [blank for blank in blanks if blank is not None]))
    wanted = None
    if cls.backward is not Function.backward:
        found = cls.backward(context, *blanks)
        gradients = found if isinstance(found, tuple) else (found,)
        wanted = [g for g, arg in zip(gradients, args, strict=False) if _is_differentiable(arg)]
    # The caller gets new tensors, so that the graph tells them from those inside `forward`.
    copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in outputs]
    marks.add("gradients", (wanted, [x for x in copies if isinstance(x, torch.Tensor)]))
    finished = [_finished(context, old, new) for old, new in zip(outputs, copies, strict=True)]
    return tuple(finished) if isinstance(result, tuple) else finished[0]


def _finished(context: _Context, output: Any, copy: Any) -> Any:
    """What the caller gets for an output, after `mark_non_differentiable` and `mark_dirty`."""
    if any(output is tensor for tensor in context.non_differentiable):
        return copy.detach()
    return output.copy_(copy) if any(output is tensor for tensor in context.dirty_tensors) else copy
