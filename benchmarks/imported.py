"""A fine-tuning step of models from `ptn.from_torch`, beside PyTorch's. Prints Markdown."""

import copy
import functools
from collections.abc import Callable

import jax
import numpy as np
import optax
import torch
import transformers

import pytreenet as ptn
from benchmarks import beside_torch
from benchmarks.timing import interleaved, milliseconds, print_header, print_row, seconds
from pytreenet.nn import functional as F

RATE, DECAY = 1e-5, 0.01
Inputs = dict[str, torch.Tensor]


def distilbert(batch: int, shortest: int, length: int) -> tuple[torch.nn.Module, Inputs]:
    """With its dropout, and with a mask: the texts have from `shortest` to `length` tokens."""
    name = "distilbert/distilbert-base-uncased"
    module = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    lengths = torch.linspace(shortest, length, batch).long()
    mask = (torch.arange(length) < lengths[:, None]).long()
    return module, {"input_ids": torch.randint(1000, 30000, mask.shape), "attention_mask": mask}


def resnet50(batch: int) -> tuple[torch.nn.Module, Inputs]:
    module = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return module, {"pixel_values": torch.randn(batch, 3, 224, 224)}


WORKLOADS = {
    "distilbert": (
        "DistilBERT, 8 texts of 64 to 128 tokens, padded",
        functools.partial(distilbert, 8, 64, 128),
    ),
    "distilbert_unpadded": (
        "DistilBERT, 8 texts of 128 tokens",
        functools.partial(distilbert, 8, 128, 128),
    ),
    "resnet50": ("ResNet-50, 8 images of 224 pixels", functools.partial(resnet50, 8)),
}


def our_step(model: ptn.Module, inputs: Inputs, labels: torch.Tensor) -> Callable[[], float]:
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model, optimizer, key, inputs, labels):
        def loss_of(model):
            model, output = model.step(**inputs, rng=key)
            return F.cross_entropy(output.logits, labels), model

        (loss, model), gradients = jax.value_and_grad(loss_of, has_aux=True)(model)
        optimizer, model = optimizer.step(model, gradients)
        return model, optimizer, jax.random.split(key)[0], loss

    batch = jax.tree.map(ptn.extend.as_array, (inputs, labels))
    state = model, ptn.Optimizer(model, optax.adamw(RATE, weight_decay=DECAY)), jax.random.key(0)

    def call() -> float:
        nonlocal state
        *state, loss = jax.block_until_ready(step(*state, *batch))
        return float(loss)

    return call


def their_step(
    module: torch.nn.Module, inputs: Inputs, labels: torch.Tensor, compiled: bool
) -> Callable[[], float]:
    """PyTorch at its best: the fused optimizer, and images channels last."""
    module = copy.deepcopy(module).to(memory_format=torch.channels_last)
    inputs = {
        name: x.to(memory_format=torch.channels_last) if x.ndim == 4 else x
        for name, x in inputs.items()
    }
    optimizer = torch.optim.AdamW(module.parameters(), RATE, weight_decay=DECAY, fused=True)
    forward = torch.compile(module, dynamic=False) if compiled else module

    def call() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(**inputs).logits, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return call


def measure(name: str, rounds: int, compiled: bool) -> None:
    title, prepare = WORKLOADS[name]
    torch.manual_seed(0)
    module, inputs = prepare()
    labels = torch.arange(len(next(iter(inputs.values())))) % 2
    imported = []
    importing = seconds(lambda: imported.append(ptn.from_torch(module.train(), **inputs)))
    model = imported.pop()

    arrays = jax.tree.map(ptn.extend.as_array, inputs)
    logits = jax.jit(lambda model, arrays: model(**arrays).logits)(model.eval(), arrays)
    if not np.allclose(logits, module.eval()(**inputs).logits.detach(), rtol=0, atol=1e-3):
        raise SystemExit(f"{name}: PyTorch and pytreenet give different results.")

    calls = {"pytreenet": our_step(model, inputs, labels)}
    calls["eager"] = their_step(module.train(), inputs, labels, compiled=False)
    if compiled:
        calls["compiled"] = their_step(module, inputs, labels, compiled=True)
    first_step = seconds(calls["pytreenet"])
    times = interleaved(calls, rounds, 0.3)
    ours = times.pop("pytreenet")
    steps = map(milliseconds, (ours, times["eager"], times.get("compiled")))
    speed_up = f"{min(times.values()) / ours:.2f}x"
    print_row(title, *steps, speed_up, f"{importing:.1f}", f"{first_step:.0f}")


def main() -> None:
    parser = beside_torch.make_parser("imported", __doc__, WORKLOADS)
    options = parser.parse_args()
    beside_torch.start("A step of AdamW in float32, in milliseconds.", is_inference=False)
    libraries = ("pytreenet", "PyTorch", "`torch.compile`", "speed-up over the better")
    print_header("workload", *libraries, "import (s)", "first step (s)")
    for name in options.only:
        torch.compiler.reset()
        measure(name, options.rounds, not options.no_compile)


if __name__ == "__main__":
    main()
