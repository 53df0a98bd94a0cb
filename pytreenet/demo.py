"""Train a conv net: `python -m pytreenet.demo [--data FOLDER]`."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
import optax

import pytreenet as ptn
from pytreenet import nn
from pytreenet._idx import DataError, Split, read_folder
from pytreenet.nn import functional as F

BATCH_SIZE = 64


class ConvNet(ptn.Module):
    """Two convolutions and two dense layers, for grey images of any size."""

    def __init__(self, classes: int) -> None:
        self.conv1 = nn.Conv2d(1, 32, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(32)
        self.conv2 = nn.Conv2d(32, 64, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(64)
        self.pool = nn.MaxPool2d(2, ceil_mode=True)
        self.hidden = nn.Dense(256, "relu")
        self.drop = nn.Dropout(0.3)
        self.head = nn.Dense(classes)

    def forward(self, x: jax.Array) -> jax.Array:
        x = F.relu(self.bn1(self.pool(self.conv1(x))))
        x = F.relu(self.bn2(self.pool(self.conv2(x))))
        logits: jax.Array = self.head(self.drop(self.hidden(x.reshape(len(x), -1))))
        return logits


def read_digits() -> tuple[Split, Split]:
    """The UCI handwritten digits (Alpaydin and Kaynak), with a random fifth held out."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise DataError(
            'The digits come with scikit-learn. In a clone, run: pip install ".[demo]"'
        ) from None
    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))
    test, train = np.split(order, [len(order) // 5])
    return (digits.images[train], digits.target[train]), (digits.images[test], digits.target[test])


def run(train: Split, test: Split, epochs: int, seed: int) -> None:
    """Train a `ConvNet`, and print its accuracy on the test images."""
    (train_images, train_labels), (test_images, test_labels) = train, test
    mean = float(train_images.mean())
    deviation = float(train_images.std()) or 1.0  # Blank images would give a deviation of zero.

    def as_input(images: np.ndarray) -> np.ndarray:
        """The images, standardised, with an axis for their one channel."""
        return (images[:, None].astype(np.float32) - mean) / deviation

    train, test = (as_input(train_images), train_labels), (as_input(test_images), test_labels)
    classes = int(max(train_labels.max(), test_labels.max())) + 1
    model = ConvNet(classes).init(seed, as_input(train_images[:1]))

    steps = epochs * math.ceil(len(train_images) / BATCH_SIZE)
    rate = optax.warmup_cosine_decay_schedule(1e-4, 3e-3, steps // 5, steps)
    trainer = ptn.Trainer(
        model, optax.adamw(rate, weight_decay=0.05), loss=F.cross_entropy, rng=seed
    )
    print(f"training on {len(train_images)} images for {epochs} epochs", flush=True)
    trainer, history = trainer.fit(train, epochs=epochs, batch_size=BATCH_SIZE)
    if history.interrupted:
        print(f"interrupted after {trainer.steps} of {steps} steps")
    scores = trainer.evaluate(test, batch_size=256, metrics="accuracy")
    print(f"test accuracy: {scores['accuracy']:.3f}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m pytreenet.demo",
        description="Train a conv net on scikit-learn's digits, or on a folder of IDX files.",
    )
    parser.add_argument(
        "--data", metavar="FOLDER", type=Path, help="MNIST-style files, gzipped or not"
    )
    parser.add_argument("--epochs", type=int, help="default: 30 on the digits, 8 with --data")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.epochs is not None and options.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        train, test = read_folder(options.data.expanduser()) if options.data else read_digits()
    except DataError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    default_epochs = 8 if options.data else 30
    run(train, test, options.epochs or default_epochs, options.seed)
    return 0


if __name__ == "__main__":
    sys.exit(main())
