import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import models, nn

PROMPTS = [[3, 1, 4, 1, 5, 9, 2], [6], [5, 3, 12, 0]]


class Block(ptn.Module):
    def __init__(self, context=40):
        self.qkv, self.rope = nn.Linear(8, 24, bias=False), nn.RotaryEmbedding(4)
        self.cache = nn.KVCache(context)

    def positions(self, time):
        return self.cache.positions(time)

    def forward(self, x):
        q, k, v = self.qkv(x).reshape(*x.shape[:2], 3, 2, 4).transpose(2, 0, 3, 1, 4)
        positions = self.positions(x.shape[1])
        y = self.cache(self.rope(q, positions), self.rope(k, positions), v)
        return x + 3 * y.swapaxes(1, 2).reshape(x.shape)


def around(*body):
    """The sine keeps a model with random weights from repeating one token."""
    return nn.Sequential(nn.Embedding(13, 8), *body, jnp.sin, nn.Linear(8, 13, bias=False))


@functools.partial(jax.jit, static_argnums=2)
def greedy(model, prompt, steps):
    """With no cache. `prompt` is padded with -1, and that padding is hidden by causality alone."""

    def add(ids, place):
        token = model(jnp.maximum(ids, 0)[None])[0, place - 1].argmax()
        return ids.at[place].set(token), token

    return jax.lax.scan(add, prompt, (prompt >= 0).sum() + jnp.arange(steps))[1]


def expected(model, prompts, steps, width=40):
    rows = [greedy(model, np.array(p + [-1] * (width - len(p))), steps).tolist() for p in prompts]
    assert len({token for row in rows for token in row}) > 2, "repeated tokens hide faults"
    return rows


@pytest.fixture(scope="module")
def model(scrambled):
    return scrambled(around(Block(), Block()))


@pytest.mark.parametrize(
    "body",
    [
        lambda: nn.Scan(Block(), 3),
        pytest.param(lambda: nn.Scan(nn.Remat(Block()), 2), marks=pytest.mark.long),
        pytest.param(lambda: nn.Scan(nn.Scan(Block(), 2), 2), marks=pytest.mark.long),
    ],
)
def test_caches_work_inside_a_scan(scrambled, body):
    model = scrambled(around(body()))
    assert models.generate(model, PROMPTS, 8).tolist() == expected(model, PROMPTS, 8)


def test_a_prompt_of_several_pieces_may_fill_the_context(model):
    prompts = [np.random.default_rng(0).integers(0, 13, n).tolist() for n in (32, 2, 19)]
    assert models.generate(model, prompts, 8).tolist() == expected(model, prompts, 8)
    with pytest.raises(ValueError, match="32 tokens and 9 new ones exceed the context of 40"):
        models.generate(model, prompts, 9)


@pytest.mark.long
def test_vmap_generates_with_each_member_of_a_stack(model):
    members = [model, jax.tree.map(jnp.flip, model)]
    tokens = jax.vmap(lambda each: models.generate(each, PROMPTS, 8))(ptn.stack(members))
    assert tokens.tolist() == [expected(each, PROMPTS, 8) for each in members]


def test_new_lengths_and_settings_share_a_few_compilations(scrambled):
    traced = []
    model = scrambled(around(Block(256))).register_forward_hook(
        lambda module, args, output: traced.append(output.shape[1]), at="0"
    )
    models.generate(model, [1], 1, rng=0, top_p=0.5, repetition_penalty=2, eos_token_id=1)
    traced.clear()
    for n in range(2, 120, 7):
        options = {"top_p": 1 / n, "repetition_penalty": n, "eos_token_id": n % 13}
        models.generate(model, [1] * n, n, rng=n, temperature=n, on_token=id, **options)
    assert traced == [16, 64]


def test_tokens_are_streamed_as_they_come_and_only_until_the_end(model):
    whole, seen = models.generate(model, PROMPTS, 8, rng=1).tolist(), []
    assert models.generate(model, PROMPTS, 8, rng=1, on_token=seen.append).tolist() == whole
    assert np.transpose(seen).tolist() == whole

    (row,), seen = expected(model, PROMPTS[:1], 8), []
    models.generate(model, PROMPTS[0], 8, eos_token_id=row[3], on_token=seen.append)
    assert seen == row[: row.index(row[3]) + 1]


def test_a_conversation_goes_on_from_its_cache_and_reads_only_what_is_new(scrambled):
    read = []

    def note(module, args):
        jax.debug.callback(lambda ids: read.append(ids.tolist()), args[0])

    model = scrambled(around(Block(), Block()))
    end = expected(model, PROMPTS, 8)[0][2]
    hooked = model.register_forward_pre_hook(note, at="0")
    replies, cache = models.generate(hooked, PROMPTS, 8, eos_token_id=end, return_cache=True)
    texts = [p + r + [7, 7] for p, r in zip(PROMPTS, replies.tolist(), strict=True)]
    texts[2][6] = (texts[2][6] + 1) % 13  # as if the tokenizer had cut the reply in another way
    for _ in range(2):  # Using a cache leaves it as it was.
        jax.effects_barrier()
        read.clear()
        tokens = models.generate(hooked, texts, 8, cache=cache)
        assert tokens.tolist() == expected(model, texts, 8)
    jax.effects_barrier()
    first_new = len(PROMPTS[0]) + replies[0].tolist().index(end)
    assert read[0][0][:4] == texts[0][first_new : first_new + 4] and len(read) == 1 + 8


def test_a_cache_refuses_what_it_was_not_made_for(model):
    _, cache = models.generate(model, PROMPTS, 8, return_cache=True)
    for other, prompts, message in [
        (jax.tree.map(jnp.flip, model), PROMPTS, "made by another model"),
        (model, PROMPTS[:2], "holds 3 texts, and there are 2 prompts"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.generate(other, prompts, 8, cache=cache)
    new_turns = [[3, 8], [6, 1], [5, 3]]
    with pytest.warns(UserWarning, match="Prompt 0 .* Pass the whole conversation"):
        tokens = models.generate(model, new_turns, 8, cache=cache)
    assert tokens.tolist() == expected(model, new_turns, 8)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda: models.generate(model, PROMPTS, 8, cache=cache))()


class Forgetful(Block):
    def positions(self, time):
        return jnp.arange(time)


class OnlyForOneRow(Block):
    def positions(self, time):
        return self.cache.positions(time).reshape(-1)[:time]


@pytest.mark.parametrize(
    "build",
    [
        lambda: around(Forgetful()).init(0),
        lambda: around(Forgetful()).init(0).bfloat16(),
        lambda: around(Forgetful()).init(0).autocast(jnp.bfloat16),
        lambda: around(OnlyForOneRow()).init(0),
    ],
)
def test_positions_that_ignore_the_cache_are_refused_before_any_token(build):
    seen = []
    with pytest.raises(ValueError, match="other logits from its caches"):
        models.generate(build(), [1], 2, on_token=seen.append)
    assert not seen


def test_new_weights_are_checked_again_and_under_jit_a_fault_gives_no_tokens(scrambled):
    model = scrambled(around(Forgetful()))
    harmless = model.with_arrays({"1.qkv.weight": jnp.zeros((24, 8))})
    assert min(models.generate(harmless, [1], 2)) >= 0
    with pytest.raises(ValueError, match="check=False"):
        models.generate(model, [1], 2)
    assert min(models.generate(model, [1], 2, check=False)) >= 0
    assert jax.jit(lambda model: models.generate(model, [1], 2))(model).tolist() == [-1, -1]


def test_a_users_layer_that_mixes_tokens_is_refused_inside_our_architecture(scrambled):
    class RunningSum(ptn.Module):
        def forward(self, x):
            return x.cumsum(-2)

    model = models.GPT2(13, n_positions=16, n_embd=8, n_layer=1, n_head=2)
    with pytest.raises(ValueError, match="other logits from its caches"):
        scrambled(model.set_submodule("h.0.mlp", RunningSum())).generate([1], 2)


def test_a_cache_that_two_layers_share_is_refused(scrambled):
    model = scrambled(around(Block(), Block()).tie("2", "1"))
    with pytest.raises(ValueError, match=r"its own nn\.KVCache"):
        models.generate(model, [1], 2, check=False)


class Counting(ptn.Module):
    def __init__(self, is_read):
        self.count, self.is_read = nn.Buffer(jnp.zeros(())), is_read

    def forward(self, x):
        self.count += x.shape[1]
        return x + self.count if self.is_read else x


def test_other_state_is_refused_if_the_logits_depend_on_it(model):
    with pytest.raises(ValueError, match=r"keeps state in 1\.count"):
        models.generate(nn.Sequential(model, Counting(True)), [1], 2)
    tokens = models.generate(nn.Sequential(model, Counting(False)), [6], 8)
    assert [tokens.tolist()] == expected(model, [[6]], 8)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (around, TypeError, r"has no nn\.KVCache"),
        (lambda: nn.Ensemble(around(Block()), 2), ValueError, r"logits of shape \(1, 1, vocab"),
    ],
)
def test_a_model_that_cannot_generate_is_refused(scrambled, build, error, message):
    with pytest.raises(error, match=message):
        models.generate(scrambled(build()), [1], 2)


def test_a_bfloat16_embedding_is_not_widened_as_a_whole():
    model = nn.Sequential(nn.Embedding(50_000, 8), Block(), nn.Linear(8, 13)).bfloat16()
    run = jax.jit(lambda model: models.generate(model, PROMPTS, 8, check=False))
    program = run.lower(jax.eval_shape(model.init, 0)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 50_000 * 8
