"""Import a PyTorch model, fine-tune it on handwritten digits, export it to ONNX and run the file.

    pip install ".[pretrained,onnx]"
    python examples/import_and_export.py

The data is the UCI handwritten digits (Alpaydin and Kaynak), which ship with scikit-learn.
"""

import argparse

import jax
import numpy as np
import onnxruntime
import optax
import transformers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F


def digits(count):
    """Training and held-out pairs, with three channels of 56 pixels a side."""
    data = load_digits()
    images = jax.image.resize(data.images[:count, None] / 8 - 1, (count, 3, 56, 56), "linear")
    x, x_test, y, y_test = train_test_split(
        np.asarray(images), data.target[:count], test_size=0.2, random_state=0
    )
    return (x, y), (x_test, y_test)


def only_logits(model, args, output):
    """transformers returns several things by name, and the loss wants one array."""
    return output.logits


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--images", type=int, default=1760, help="how many of the digits to use")
    parser.add_argument("--out", default="digits.onnx", help="the file to write")
    options = parser.parse_args(argv)
    train, (x_test, y_test) = digits(options.images)

    original = transformers.AutoModelForImageClassification.from_pretrained("facebook/dinov2-small")
    model = ptn.from_torch(original, x_test[:2]).register_forward_hook(only_logits)

    # The last block trains, and so does a new head for ten classes.
    model = model.requires_grad_(False).requires_grad_(True, at="dinov2.encoder.layer.11")
    model = model.replace(classifier=nn.Linear(768, 10)).init(0).train()
    schedule = optax.cosine_onecycle_schedule(options.epochs * len(train[0]) // 32, 1e-3)
    trainer = ptn.Trainer(model, optax.adam(schedule), loss=F.cross_entropy)
    trainer, _ = trainer.fit(train, epochs=options.epochs)

    ptn.export(options.out, trainer.model.eval(), x_test[:2])
    session = onnxruntime.InferenceSession(options.out)
    (logits,) = session.run(None, {session.get_inputs()[0].name: x_test})
    accuracy = np.mean(logits.argmax(1) == y_test)
    difference = np.abs(logits - trainer.predict(x_test)).max()
    print(f"{options.out} has a held-out accuracy of {accuracy:.1%}.")
    print(f"Its logits differ from the model's by at most {difference:.0e}.")
    return accuracy, difference


if __name__ == "__main__":
    main()
