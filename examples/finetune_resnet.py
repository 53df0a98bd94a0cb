"""Give a pretrained ResNet-18 a new head, and train the head alone on handwritten digits.

    pip install ".[hub,demo]"
    python examples/finetune_resnet.py

The data is the UCI handwritten digits (Alpaydin and Kaynak), which ship with scikit-learn.
"""

import argparse

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pytreenet as ptn
from pytreenet import nn
from pytreenet.models import ResNet
from pytreenet.nn import functional as F

IMAGENET_MEAN = np.float32([0.485, 0.456, 0.406]).reshape(1, 3, 1, 1)
IMAGENET_STD = np.float32([0.229, 0.224, 0.225]).reshape(1, 3, 1, 1)


def digits(size):
    """Training and held-out pairs, enlarged and scaled like the photos that the backbone knows."""
    data = load_digits()
    grey = jax.image.resize(data.images[:, None] / 16, (len(data.images), 1, size, size), "linear")
    images = (np.asarray(grey) - IMAGENET_MEAN) / IMAGENET_STD
    x, x_test, y, y_test = train_test_split(images, data.target, test_size=0.2, random_state=0)
    return (x, y), (x_test, y_test)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--size", type=int, default=64, help="the side of an image, in pixels")
    options = parser.parse_args(argv)
    train, held_out = digits(options.size)

    # It comes in eval mode and is left there, so BatchNorm's statistics are frozen too.
    backbone = ResNet.from_pretrained("timm/resnet18.a1_in1k").requires_grad_(False)
    model = backbone.replace(fc=nn.Linear(512, 10)).init(0)  # draws only what is missing
    print("Training", *model.trainable_parameters())

    trainer = ptn.Trainer(model, optax.adam(1e-2), loss=F.cross_entropy)
    trainer, history = trainer.fit(
        train, epochs=options.epochs, validation=held_out, metrics="accuracy"
    )
    accuracy = history["val_accuracy"][-1]
    print(f"Held-out accuracy: {accuracy:.1%}")
    return trainer.model, accuracy


if __name__ == "__main__":
    main()
