"""The examples of the manual's page on experiments, at a small size."""

import gzip
import re

import jax
import numpy as np
import pytest

from examples import fashion_mnist, gan

pytestmark = pytest.mark.long


def test_augmentation_gives_every_mirror_and_shift_and_nothing_else():
    image = np.arange(1, 13, dtype=np.uint8).reshape(3, 4)
    changed = fashion_mnist.Augment(1)(np.tile(image, (400, 1, 1)), rng=0)
    expected = {
        np.pad(source, 1)[top : top + 3, left : left + 4].tobytes()
        for source in (image, image[:, ::-1])
        for top, left in np.ndindex(3, 3)
    }
    assert {each.tobytes() for each in np.asarray(changed)} == expected
    np.testing.assert_array_equal(fashion_mnist.Augment(1).eval()(image[None])[0], image)


def test_the_fashion_example_learns_from_idx_files(tmp_path, capsys):
    labels = np.arange(32, dtype=np.uint8) % 2
    images = np.zeros((32, 28, 28), np.uint8)
    images[labels == 1, :14] = 255
    for split in ("train", "t10k"):
        for name, header, array in [("images-idx3", 16, images), ("labels-idx1", 8, labels)]:
            content = gzip.compress(bytes(header) + array.tobytes())
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(content)
    with jax.numpy_rank_promotion("allow"):  # optax's muon needs it.
        fashion_mnist.main(["--data", str(tmp_path), "--epochs", "40"])
    assert "test accuracy: 1.0000" in capsys.readouterr().out


def test_the_gan_beats_one_gaussian(tmp_path, capsys):
    gan.main(["--steps", "4000", "--picture", str(tmp_path / "gan.png")])
    real, fake, gaussian = map(float, re.findall(r"test (\S+),", capsys.readouterr().out))
    assert abs(real - 0.5) < 0.05 and real < fake < gaussian
    assert (tmp_path / "gan.png").read_bytes().startswith(b"\x89PNG")
