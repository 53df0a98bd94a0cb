"""The chat example as a program of its own, with piped input, where PyTorch cannot be imported."""

import itertools
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import transformers

from pytreenet.models import Llama

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WITHOUT_TORCH = (
    "import runpy, sys; sys.modules['torch'] = None; "
    "runpy.run_module('examples.chat', run_name='__main__')"
)


def chat(lines, *options):
    result = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", WITHOUT_TORCH, *options],
        input="\n".join(lines).encode(),
        capture_output=True,
        cwd=Path(__file__).parents[2],
    )
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode(), result.stderr.decode()


def parrot(tokens, vocab_size, context):
    """A Llama that follows each of these tokens with the next one, whatever came before."""
    assert len(set(tokens)) == len(tokens)
    sizes = {"intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = Llama(vocab_size, hidden_size=16, max_position_embeddings=context, **sizes)
    shapes = jax.eval_shape(lambda: model.init(0).state_dict())
    state = {name: np.zeros(each.shape, "float32") for name, each in shapes.items()}
    state["norm.weight"] += 100
    for feature, (token, following) in enumerate(itertools.pairwise(tokens)):
        state["embed_tokens.weight"][token, feature] = 1
        state["lm_head.weight"][following, feature] = 1
    return model.load_state_dict(state).replace(eos_token_id=tokens[-1])


def test_replies_are_whole_and_harmless_and_a_full_context_is_explained(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    assert len(tokenizer.encode("🦉")) > 1
    # A prompt ends with a new line. The reply has a code that would clear the screen.
    tokens = tokenizer.encode("\n") + tokenizer.encode("Hoot 🦉\x1b[2J<|im_end|>")
    parrot(tokens, len(tokenizer), context=80).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    lines = ["Hello", "", "Again", "Little room is left", "None is left", "/new", "Hello"]
    replies, notes = chat(lines, "--model", str(tmp_path))
    # The context ends within the third owl, and the fourth message gets no reply.
    whole = "Hoot 🦉\\x1b[2J"
    assert replies.splitlines() == [whole, whole, "Hoot ", whole]
    assert notes.count("The context of 80 tokens is full") == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("weights", ["float32", "bfloat16", "int8"])
def test_the_published_model_remembers_an_earlier_turn(weights):
    lines = ["My dog is called Biscuit.", "What is my dog called?"]
    options = "--weights", weights, "--temperature", "0", "--max-new-tokens", "20"
    replies, _ = chat(lines, *options)
    assert "Biscuit" in replies.splitlines()[-1]
