import jax
import numpy as np
import pytest

from pytreenet.models._generation.sampling import check_sampler

CHANCES = np.array([0.05, 0.4, 0.1, 0.3, 0.15], "f")


def choose(logits, texts=((0,),), lengths=(1,), **options):
    names = "temperature", "top_k", "top_p", "repetition_penalty", "rng"
    sampler = check_sampler(**dict.fromkeys(names) | options)
    arrays = np.array(logits, "f"), np.array(texts), np.array(lengths)
    return np.asarray(jax.jit(type(sampler).choose)(sampler, *arrays, 0))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_p": 0}, [1]),
        ({"top_p": 0.39}, [1]),
        ({"top_p": 0.41}, [1, 3]),
        ({"top_p": 0.9}, [1, 2, 3, 4]),
        ({"top_p": 0.9999999}, [0, 1, 2, 3, 4]),
        ({"top_p": 0.8, "top_k": 3}, [1, 3]),  # Among the three, these two have 0.82.
        ({"top_p": 0.8, "temperature": 0.5}, [1, 3]),  # The squares of these two have 0.88.
    ],
)
def test_top_p_draws_from_the_fewest_tokens_that_reach_it(options, kept):
    tokens = choose(np.tile(np.log(CHANCES), (4000, 1)), rng=0, **options)
    chances = np.isin(range(5), kept) * CHANCES ** (1 / options.get("temperature", 1))
    assert sorted(set(tokens)) == kept
    shares = np.bincount(tokens, minlength=5) / 4000
    np.testing.assert_allclose(shares, chances / chances.sum(), atol=0.032)  # 4 deviations


def test_the_repetition_penalty_lowers_each_real_token_once():
    logits = [[3, 2, 0], [-1, -1.9, -9], [5, 2, 0], [3, 2, 0]]
    texts, lengths = [[0, 2], [0, 2], [0, 0], [2, 0]], [2, 2, 2, 1]
    assert choose(logits, texts, lengths, repetition_penalty=2).tolist() == [1, 1, 0, 0]
