"""Train a conv net on Fashion-MNIST, with augmentation inside the compiled step.

    apt install dataset-fashion-mnist
    python examples/fashion_mnist.py --seed 0

The data is Zalando Research's. With `--tune`, the last 10,000 training images are held out and
scored in place of the test set, which is how the settings here were chosen.
"""

import argparse
import gzip
import math
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pytreenet as ptn
from pytreenet import nn

BATCH_SIZE = 128
MEAN, DEVIATION = 73.0, 90.0  # of the training images' pixels


class Augment(ptn.Module):
    """In training, mirrors half of the images and shifts each by up to `most` pixels."""

    most: int

    def forward(self, images):
        if not self.training:
            return images

        def change(image, mirrors, corner):
            padded = jnp.pad(jnp.where(mirrors, image[:, ::-1], image), self.most)
            return jax.lax.dynamic_slice(padded, corner, image.shape)

        mirrors = jax.random.bernoulli(self.next_key(), 0.5, len(images))
        corners = jax.random.randint(self.next_key(), (len(images), 2), 0, 2 * self.most + 1)
        return jax.vmap(change)(images, mirrors, corners)


def block(inputs, outputs, pools=False):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    pool = [nn.MaxPool2d(2)] if pools else []
    return nn.Sequential(conv, *pool, nn.BatchNorm2d(outputs), nn.ReLU())


class Net(ptn.Module):
    def __init__(self):
        self.augment = Augment(most=1)
        self.body = nn.Sequential(
            block(1, 32, pools=True),
            block(32, 64),
            block(64, 64, pools=True),
            block(64, 128),
            block(128, 128, pools=True),
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(128 * 3 * 3, 10))

    def forward(self, images):
        x = (self.augment(images)[:, None] - MEAN) / DEVIATION
        return self.head(self.body(x))


def rule_for(model, steps):
    """Muon for the convolutions after the first, and Adam for the rest."""
    numbers = {
        name: optax.contrib.MuonDimensionNumbers(axes.inputs, axes.outputs)
        if axes and name.startswith("body") and not name.startswith("body.0")
        else None
        for name, axes in ptn.weight_axes(model).items()
    }
    rate = optax.join_schedules(
        [
            optax.linear_schedule(0, 0.01, steps // 20),
            optax.linear_schedule(0.01, 0, steps - steps // 20),
        ],
        [steps // 20],
    )
    return optax.contrib.muon(rate, weight_decay=0.1, muon_weight_dimension_numbers=numbers)


def read(folder, split):
    """The images and the labels of two IDX files, whose headers take 16 and 8 bytes."""

    def numbers(name, offset):
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=offset)

    images = numbers(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    return images, numbers(f"{split}-labels-idx1-ubyte.gz", 8)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tune", action="store_true", help="score a sixth of the training set")
    options = parser.parse_args(argv)
    if not options.data.is_dir():
        parser.error(f"There is no folder {options.data}. Name the one with the IDX files: --data.")

    start = time.monotonic()
    images, labels = read(options.data, "train")
    if options.tune:
        cut = len(images) * 5 // 6
        train, held_out = (images[:cut], labels[:cut]), (images[cut:], labels[cut:])
    else:
        train, held_out = (images, labels), read(options.data, "t10k")
    steps = options.epochs * math.ceil(len(train[0]) / BATCH_SIZE)

    model = Net().init(options.seed)
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    trainer = ptn.Trainer(model, rule_for(model, steps), loss=loss, rng=options.seed)
    trainer, _ = trainer.fit(train, batch_size=BATCH_SIZE, steps=steps)
    accuracy = trainer.evaluate(held_out, batch_size=500, metrics="accuracy")["accuracy"]
    split = "validation" if options.tune else "test"
    print(f"{split} accuracy: {accuracy:.4f}, after {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
