import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file


@pytest.fixture(scope="session")
def scrambled():
    """Fills a model with large values, where its own small weights and zero biases hide faults."""

    def scramble(model):
        rng = np.random.default_rng(0)
        shapes = jax.eval_shape(model.init, 0)
        return jax.tree.map(lambda a: jax.device_put(rng.normal(0, 0.5, a.shape)), shapes).eval()

    return scramble


@pytest.fixture
def publish(tmp_path):
    """Writes a config and weights to a folder, as the Hub has them."""

    def write(config, arrays=None, name="model"):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        if arrays is not None:
            arrays = {key: np.array(value, order="C") for key, value in arrays.items()}
            save_file(arrays, folder / "model.safetensors")
        return folder

    return write
