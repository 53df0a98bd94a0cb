"""How much narrower weights raise a language model's perplexity.

    python -m benchmarks.perplexity

The text is from the Python Language Reference, which ships with Python as `pydoc_data.topics`, so
it differs a little between versions of Python. It is cut into windows that do not overlap, and
every token of a window but the first is predicted. This needs the Hub and `tokenizers`.
"""

import argparse
import math
import platform
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer

from pytreenet import models, nn
from pytreenet.nn import functional as F

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = "objects", "execmodel", "types"
WINDOW = 1024


@jax.jit
def mean_loss(model, window):
    logits = model(window[None])[0, :-1]
    return F.cross_entropy(logits.astype(jnp.float32), window[1:])


def perplexity(model, windows):
    return math.exp(np.mean([float(mean_loss(model, window)) for window in windows]))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file to use instead")
    parser.add_argument("--windows", type=int, default=9, help=f"of {WINDOW} tokens each")
    options = parser.parse_args(argv)
    if options.text is None:
        text = "\n".join(topics[name] for name in TOPICS)
        source = f"the Language Reference of Python {platform.python_version()}"
    else:
        text, source = options.text.read_text("utf-8"), options.text.name
    ids = Tokenizer.from_pretrained(NAME).encode(text).ids
    if not 0 < options.windows * WINDOW <= len(ids):
        parser.error(f"The text has {len(ids):,} tokens, enough for {len(ids) // WINDOW} windows.")
    windows = np.array(ids[: options.windows * WINDOW], np.int32).reshape(-1, WINDOW)
    print(f"{NAME} on {windows.size:,} tokens of {source}")

    model = models.Llama.from_pretrained(NAME, dtype=jnp.float32)
    versions = {
        "float32": lambda: model,
        "bfloat16": model.bfloat16,
        "int8": lambda: nn.utils.quantize(model),
    }
    found = {}
    for weights, make in versions.items():
        version = make()
        found[weights] = perplexity(version, windows)
        megabytes = sum(array.nbytes for array in version.parameters()) / 1e6
        rise = found[weights] / found["float32"] - 1
        print(f"{weights:10}{megabytes:5.0f} MB  perplexity {found[weights]:.3f}  {rise:+.2%}")
    return found


if __name__ == "__main__":
    main()
