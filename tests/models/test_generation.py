import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.models import GPT2

SIZES = {"vocab_size": 23, "n_positions": 20, "n_embd": 16, "n_layer": 2, "n_head": 2}
PROMPTS = [[3, 1, 4, 1, 5, 9, 2], [6], [5, 3, 22, 0]]
call = jax.jit(GPT2.__call__)


@pytest.fixture(scope="module")
def model(scrambled):
    model = scrambled(GPT2(**SIZES, tie_word_embeddings=False))
    # Large biases would have it say the same token every time.
    return model.with_arrays({k: v / 10 for k, v in model.named_parameters() if "bias" in k})


def next_logits(model, ids):
    """With no cache and no mask. What follows the ids is hidden by causality alone."""
    return np.asarray(call(model, np.array(ids + [0] * (20 - len(ids)))))[len(ids) - 1]


def uncached(model, prompt, steps=8):
    ids = list(prompt)
    for _ in range(steps):
        ids.append(int(next_logits(model, ids).argmax()))
    return ids[len(prompt) :]


@pytest.fixture(scope="module")
def expected(model):
    rows = [uncached(model, prompt) for prompt in PROMPTS]
    assert all(len(set(row)) > 2 for row in rows), "a model that repeats itself hides faults"
    return rows


def test_unequal_prompts_give_what_each_gives_alone_without_a_cache(model, expected):
    assert model.generate(PROMPTS, 8).tolist() == expected


def test_a_prompt_may_fill_the_context(model):
    prompt = list(range(17))
    assert model.generate(prompt, 3).tolist() == uncached(model, prompt, 3)


def test_one_new_token_needs_no_second_step(model, expected):
    assert model.generate(PROMPTS, 1).tolist() == [row[:1] for row in expected]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_of_any_value_may_be_on_either_side(model, expected, side):
    pads = [[-100] * (30 - len(prompt)) for prompt in PROMPTS]
    pairs = zip(pads, PROMPTS, strict=True)
    ids = np.array([pad + prompt if side == "left" else prompt + pad for pad, prompt in pairs])
    assert model.generate(ids, 8, attention_mask=ids >= 0).tolist() == expected


def test_a_tokenizers_lists_are_taken_as_keywords(model, expected):
    encoded = {"input_ids": PROMPTS, "attention_mask": [[1] * len(p) for p in PROMPTS]}
    assert model.generate(**encoded, max_new_tokens=8).tolist() == expected


def test_it_runs_under_jit_with_traced_ids_and_mask(model, expected):
    ids = np.array([prompt + [-1] * (7 - len(prompt)) for prompt in PROMPTS])
    run = jax.jit(lambda model, ids: model.generate(ids, 8, attention_mask=ids >= 0))
    assert run(model, ids).tolist() == expected
    ids[0, 0], ids[1, 0] = 23, -1  # an id out of range and an empty prompt, which cannot raise
    assert run(model, ids).tolist() == [[-1] * 8, [-1] * 8, expected[2]]


def test_a_row_repeats_the_end_token_while_the_others_go_on(model, expected):
    end = expected[0][2]
    stops = [row.index(end) if end in row else 8 for row in expected]
    assert len(set(stops)) > 1
    wanted = [row[:stop] + [end] * (8 - stop) for row, stop in zip(expected, stops, strict=True)]
    assert model.replace(eos_token_id=end).generate(PROMPTS, 8).tolist() == wanted


def test_any_of_several_end_tokens_ends_a_row(model, expected):
    ends = [expected[0][2], next(token for token in expected[1] if token not in expected[0])]
    stops = [next((i for i, token in enumerate(row) if token in ends), 7) for row in expected]
    wanted = [row[:i] + [row[i]] * (8 - i) for row, i in zip(expected, stops, strict=True)]
    assert {row[-1] for row in wanted} >= set(ends)
    assert model.replace(eos_token_id=ends).generate(PROMPTS, 8).tolist() == wanted
    assert model.generate(PROMPTS, 8, eos_token_id=np.array(ends)).tolist() == wanted


def test_the_loop_is_traced_once_and_stops_when_every_row_has_ended(model, expected):
    traces, runs = [], []

    def note(module, args, output):
        traces.append(output.shape)
        jax.debug.callback(lambda: runs.append(1))

    end = expected[0][2]
    hooked = model.replace(eos_token_id=end).register_forward_hook(note, at="lm_head")
    assert hooked.generate(PROMPTS[0], 8).tolist()[2:] == [end] * 6
    jax.effects_barrier()
    assert len(runs) == expected[0].index(end) + 1
    hooked.generate(PROMPTS[2], 8)
    assert traces == [(1, 1, 23)] * 2  # once for the caches' shapes, and the loop's body


@pytest.mark.parametrize("top_k", [None, 3])
def test_samples_follow_the_softmax_at_that_temperature(model, top_k):
    logits = next_logits(model, [6])
    chances = np.exp(logits / 1.5) * (logits >= np.sort(logits)[-(top_k or 23)])
    tokens = np.asarray(model.generate([[6]] * 4000, 1, temperature=1.5, top_k=top_k, rng=0))
    shares = np.bincount(tokens[:, 0], minlength=23) / 4000
    np.testing.assert_allclose(shares, chances / chances.sum(), atol=0.03)  # 4 deviations
    assert not shares[chances == 0].any()


def test_sampling_depends_on_the_key_and_the_step_and_cools_to_greedy(model, expected):
    def sample(temperature, rng):
        return model.generate(PROMPTS, 8, temperature=temperature, rng=rng).tolist()

    assert sample(1, 0) == sample(None, jax.random.key(0)) != sample(1, 1)
    assert all(len(set(row)) > 3 for row in sample(1e6, 0))  # one key for all steps would repeat
    assert sample(1e-40, 0) == sample(0, 0) == expected


def test_a_seed_draws_what_it_drew_in_the_first_release(model):
    tokens = model.generate(PROMPTS, 5, temperature=2, top_k=9, rng=7)
    assert tokens.tolist() == [[8, 12, 8, 10, 4], [9, 13, 5, 7, 17], [1, 22, 9, 1, 11]]


def test_a_hook_may_change_the_mask(model, expected):
    def see_only_two_tokens(module, args):
        x, mask = args
        return x, mask & (mask[..., ::-1].cumsum(-1)[..., ::-1] <= 2)

    hooked = model.register_forward_pre_hook(see_only_two_tokens, at="h.0.attn")
    tokens = hooked.generate(PROMPTS, 8).tolist()
    assert tokens == [uncached(hooked, prompt) for prompt in PROMPTS] != expected


def test_it_calls_layers_that_have_been_wrapped(model, expected):
    class Adapted(ptn.Module):
        base: nn.Linear
        change: jax.Array

        def forward(self, x):
            return self.base(x) + x @ self.change

    def wrap(module):
        if isinstance(module, nn.Linear):
            return Adapted(module, rng.normal(0, 0.3, module.weight.shape[::-1]))

    rng = np.random.default_rng(0)
    adapted = model.requires_grad_(False).apply(wrap)
    tokens = adapted.generate(PROMPTS, 8).tolist()
    assert tokens == [uncached(adapted, prompt) for prompt in PROMPTS] != expected


def test_under_autocast_the_cache_takes_the_narrow_dtype(model):
    narrow = model.autocast(jnp.bfloat16)
    program = jax.jit(lambda model: model.generate(PROMPTS, 8)).lower(narrow).as_text()
    assert "3x2x20x8xbf16" in program and "3x2x20x8xf32" not in program


@pytest.mark.parametrize("backend", [None, "jax"])
@pytest.mark.parametrize("batch", [1, 3])
def test_xla_updates_the_cache_in_place(scrambled, batch, backend):
    model = scrambled(GPT2(23, n_positions=515, n_embd=128, n_layer=1, n_head=2))
    run = jax.jit(lambda model: model.generate([[1]] * batch, 514))
    with ptn.kernels.use_backend(backend):
        program = run.lower(model).compile().as_text()
    in_the_loop = program[: program.index("ENTRY")]
    assert re.search(r"515,64\].* (custom-call|scatter|dynamic-update-slice)\(", in_the_loop)
    assert not re.search(r"\[\S*515,\S*64\]\S* (copy|transpose)\(", in_the_loop)


def test_logits_of_nan_raise_where_argmax_would_give_token_zero(model):
    late = model.with_arrays({"wpe.weight": model.wpe.weight.at[10].set(jnp.nan)})
    with pytest.raises(FloatingPointError, match="NaN"):
        late.generate(PROMPTS, 8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_new_tokens": 14}, ValueError, "7 tokens and 14 new .* of 20. Ask for at most 13"),
        ({"input_ids": [1] * 20}, ValueError, "Shorten the prompt"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens must be at least 1"),
        ({"input_ids": [[1], []]}, ValueError, "A prompt is empty"),
        ({"input_ids": []}, ValueError, "A prompt is empty"),
        ({"input_ids": [[1], [2, 23]]}, ValueError, "id 23 is out of range"),
        ({"input_ids": [2**32 + 1]}, ValueError, "out of range"),
        ({"input_ids": [[1], [2.5, 1]]}, TypeError, "integer token ids"),
        ({"input_ids": "Once upon"}, TypeError, "tokenizer"),
        ({"input_ids": np.ones((1, 2, 3), int)}, ValueError, r"\(batch, time\)"),
        ({"attention_mask": np.ones((3, 7))}, ValueError, "as long as its prompt"),
        ({"input_ids": [1, 2], "attention_mask": [0, -1e9]}, ValueError, "only 1"),
        ({"temperature": 0.7}, ValueError, "Pass rng="),
        ({"top_p": 0.5}, ValueError, "Pass rng="),
        ({"top_p": 90, "rng": 0}, ValueError, "top_p must be"),
        ({"repetition_penalty": 0}, ValueError, "1 is no penalty"),
        ({"eos_token_id": 23}, ValueError, "below vocab_size"),
        ({"on_token": True}, TypeError, "on_token must be a function"),
        ({"cache": True}, TypeError, "return_cache=True"),
        ({"top_k": 5}, ValueError, "Pass rng="),
        ({"temperature": -1, "rng": 0}, ValueError, "temperature must be at least 0"),
        ({"temperature": np.inf, "rng": 0}, ValueError, "temperature must be finite"),
        ({"top_k": 0, "rng": 0}, ValueError, "top_k must be at least 1"),
    ],
)
def test_bad_arguments_are_refused(model, arguments, error, message):
    with pytest.raises(error, match=message):
        model.generate(**{"input_ids": PROMPTS, "max_new_tokens": 2} | arguments)


def test_an_undrawn_model_names_init():
    with pytest.raises(RuntimeError, match=r"model\.init"):
        GPT2(**SIZES).generate([1], 2)
