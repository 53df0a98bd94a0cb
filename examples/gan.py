"""Train a GAN on handwritten digits, with one optimizer for the critic and one for the generator.

    pip install ".[demo,plots]"
    python examples/gan.py

The data is the UCI handwritten digits (Alpaydin and Kaynak), which ship with scikit-learn.
"""

import argparse

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neighbors import NearestNeighbors
from sklearn.svm import SVC

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

NOISE, WIDTH, PIXELS = 16, 256, 64


def mlp(inputs, outputs):
    hidden = nn.Linear(inputs, WIDTH), nn.LeakyReLU(0.2), nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(0.2)
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


class GAN(ptn.Module):
    def __init__(self):
        self.generator, self.critic = mlp(NOISE, PIXELS), mlp(PIXELS, 1)

    def forward(self, count):
        """That many images, whose pixels are from -1 to 1."""
        return jax.numpy.tanh(self.generator(jax.random.normal(self.next_key(), (count, NOISE))))

    def judge(self, images):
        """The logit that each image is real. Noise hides that real pixels have only 17 levels."""
        return self.critic(images + 0.2 * jax.random.normal(self.next_key(), images.shape))


def critic_loss(gan, real):
    return (F.softplus(-gan.judge(real)) + F.softplus(gan.judge(gan(len(real))))).mean()


def generator_loss(gan, real):
    return F.softplus(-gan.judge(gan(len(real)))).mean()


def nearest_neighbour_test(real, other):
    """How often an image's nearest neighbour is from its own set: 0.5 if the sets are alike."""
    both = np.concatenate([real, other])
    neighbours = NearestNeighbors(n_neighbors=1).fit(both).kneighbors(return_distance=False)
    is_real = np.arange(len(both)) < len(real)
    return np.mean(is_real[neighbours[:, 0]] == is_real)


def draw(sets, path):
    figure, panels = plt.subplots(1, len(sets), figsize=(3 * len(sets), 3.2), layout="constrained")
    for panel, (title, images) in zip(panels, sets.items(), strict=True):
        framed = np.pad(images[:64].reshape(8, 8, 8, 8), [(0, 0)] * 2 + [(1, 1)] * 2, "minimum")
        panel.imshow(np.hstack(np.hstack(framed)), "gray_r", vmin=-1, vmax=1)
        panel.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=90)
    plt.close(figure)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", default="gan.png", help="the file for the picture of samples")
    options = parser.parse_args(argv)
    digits = load_digits()
    train, held_out, labels, _ = train_test_split(
        digits.data / 8 - 1, digits.target, test_size=517, random_state=0
    )

    trainer = ptn.Trainer(
        GAN().init(options.seed),
        {"critic": optax.adam(1e-3, b1=0.5), "generator": optax.adam(1e-3, b1=0.5)},
        objective={"critic": critic_loss, "generator": generator_loss},
        ema=0.998,
        rng=options.seed,
    )
    trainer, _ = trainer.fit(train, batch_size=128, steps=options.steps)

    count, generator = len(held_out), np.random.default_rng(0)
    gaussian = generator.multivariate_normal(train.mean(0), np.cov(train.T), count)
    sets = {
        "training images": train[:count],
        "GAN": np.asarray(trainer.averaged(count, rng=0)),
        "one Gaussian": gaussian.clip(-1, 1),
    }
    classifier = SVC().fit(train, labels)
    for name, images in sets.items():
        test = nearest_neighbour_test(held_out, images)
        rarest = np.bincount(classifier.predict(images), minlength=10).min() / count
        print(f"{name}: nearest-neighbour test {test:.3f}, share of the rarest digit {rarest:.3f}")
    draw(sets, options.picture)


if __name__ == "__main__":
    main()
