"""Teach GPT-2 to name irises through low-rank adapters, and save the adapters alone.

    pip install ".[hub,demo]" tokenizers
    python examples/lora_gpt2.py

LoRA is from Hu et al., 2021. The data is Fisher's irises, which ship with scikit-learn.
"""

import argparse
from pathlib import Path

import numpy as np
import optax
from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split
from tokenizers import Tokenizer

import pytreenet as ptn
from pytreenet import nn
from pytreenet.models import GPT2
from pytreenet.nn import functional as F

NAME = "distilbert/distilgpt2"
ADAPTERS = "*lora_*"
IGNORED = -100  # the label that cross_entropy skips


def with_adapters(model):
    """The model frozen, with an undrawn adapter in each linear layer of its blocks."""
    return nn.utils.lora(model, at="h", rank=8)


def irises():
    """Training and held-out pairs of a question and its answer."""
    data = load_iris()
    pairs = [
        (f"Petals {length} by {width} cm:", f" {data.target_names[species]}")
        for (*_, length, width), species in zip(data.data, data.target, strict=True)
    ]
    return train_test_split(pairs, test_size=0.2, random_state=0, stratify=data.target)


def encode(pairs, tokenizer, end):
    """Ids padded on the right, and at each one the next token, if that belongs to the answer."""
    rows = [(tokenizer.encode(q).ids, [*tokenizer.encode(a).ids, end]) for q, a in pairs]
    shape = len(rows), max(len(question + answer) for question, answer in rows)
    ids, labels = np.full(shape, end), np.full(shape, IGNORED)
    for row, (question, answer) in enumerate(rows):
        ids[row, : len(question + answer)] = question + answer
        labels[row, len(question) : len(question + answer)] = answer
    return ids[:, :-1], labels[:, 1:]


def next_token_loss(logits, labels):
    return F.cross_entropy(logits.reshape(labels.size, -1), labels.ravel())


def answers(model, tokenizer, pairs):
    tokens = model.generate([tokenizer.encode(question).ids for question, _ in pairs], 5)
    return tokenizer.decode_batch(tokens.tolist())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=16)
    parser.add_argument("--out", type=Path, default="adapters.safetensors")
    options = parser.parse_args(argv)
    train, held_out = irises()
    tokenizer, base = Tokenizer.from_pretrained(NAME), GPT2.from_pretrained(NAME)

    model = with_adapters(base).init(0).train()
    print(f"Training {sum(p.size for p in model.trainable_parameters().values()):,} parameters")
    rate = optax.cosine_decay_schedule(1e-3, options.epochs * len(train) // 8)
    trainer = ptn.Trainer(model, optax.adam(rate), loss=next_token_loss)
    trainer, _ = trainer.fit(
        encode(train, tokenizer, base.eos_token_id), epochs=options.epochs, batch_size=8
    )
    ptn.save(options.out, trainer.model, only=ADAPTERS)
    print(f"Saved {options.out}, {options.out.stat().st_size / 1e6:.1f} MB")

    # All that another program needs: the published weights and that file.
    restored = ptn.load(options.out, with_adapters(base), only=ADAPTERS).eval()
    before, after = (answers(each, tokenizer, held_out) for each in (base, restored))
    for (question, _), old, new in zip(held_out[:3], before, after, strict=False):
        print(f"{question} {old!r} before, {new!r} after")
    right = sum(given == wanted for given, (_, wanted) in zip(after, held_out, strict=True))
    print(f"Held out: {right} of {len(held_out)} named correctly")
    return trainer.model, restored, after


if __name__ == "__main__":
    main()
