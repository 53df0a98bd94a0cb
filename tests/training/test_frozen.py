"""A frozen base costs a step no memory, and the members of an ensemble can share one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import callbacks, kernels, nn
from pytreenet.nn import functional as F
from pytreenet.nn.utils import lora, merge_lora, quantize

XS = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)

call = jax.jit(lambda model, x: model(x))
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def filled(model, seed=0):
    rng = np.random.default_rng(seed)
    undrawn = {n: a for n, a in model.named_parameters() if not isinstance(a, jax.Array)}
    return model.with_arrays(
        {n: rng.normal(0, 0.5, a.shape).astype("f") for n, a in undrawn.items()}
    )


def trainer_of(model, **options):
    return ptn.Trainer(model, optax.adam(0.05), loss=F.mse_loss, **options)


def base_arrays(model):
    return [array for name, array in model.named_parameters() if "lora_" not in name]


def has_same_base(first, second):
    pairs = zip(base_arrays(first), base_arrays(second), strict=True)
    return all(ours is theirs for ours, theirs in pairs)


@functools.cache
def base():
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Scan(nn.Linear(4, 4), 2)
    return quantize(nn.Sequential(*layers).init(0), at="0")


@functools.cache
def adapters():
    return [filled(lora(base(), rank=2, alpha=1 + seed), seed) for seed in range(3)]


@functools.cache
def together():
    return nn.Ensemble(adapters(), share_frozen=True)


@pytest.mark.parametrize(
    ("members", "accumulate", "int8"),
    [(None, 1, False), (8, 1, False), (8, 2, False), (8, 1, True)],
)
def test_a_step_needs_no_memory_of_the_bases_size(members, accumulate, int8):
    """A gradient, a moment, a copy or a repeat of one weight would each take a whole weight."""
    if int8 and kernels.backend() != "llvm":
        pytest.skip("Only the compiled kernels read int8 as it is stored.")
    layer = nn.Linear(1024, 1024).to_empty()
    weight = layer.weight.nbytes
    layer = quantize(layer) if int8 else layer
    model = lora(nn.Sequential(layer, nn.Tanh(), layer), rank=1)
    model = nn.Ensemble(model, members, share_frozen=True) if members else model
    trainer, batch = trainer_of(filled(model), accumulate=accumulate), (jnp.ones((16, 1024)),) * 2
    compiled = trainer._compiled
    lowered = compiled._update.lower(*compiled._frozen.split(trainer), batch, False)
    memory = lowered.compile({"xla_backend_optimization_level": 0}).memory_analysis()
    stored = weight / 2 if int8 else 2 * weight
    assert stored < memory.argument_size_in_bytes < stored + weight / 5
    assert memory.output_size_in_bytes + memory.temp_size_in_bytes < weight


@pytest.mark.parametrize("on_mesh", [False, True])
def test_step_and_fit_give_back_the_very_arrays_of_the_base(on_mesh):
    options = {"mesh": jax.make_mesh((2,), ("data",))} if on_mesh else {}
    trainer = trainer_of(filled(lora(filled(nn.Linear(4, 4)), rank=2)), **options)
    stepped, first_loss = trainer.step(XS, XS)
    fitted, history = trainer.fit((XS, XS), epochs=9, progress=False)
    assert has_same_base(stepped.model, trainer.model) and has_same_base(
        fitted.model, trainer.model
    )
    assert history["loss"][-1] < first_loss and not base_arrays(trainer.model)[0].is_deleted()


def test_fit_deletes_no_base_when_a_thawed_relative_steps_in_between():
    model = filled(lora(filled(nn.Linear(4, 4)), rank=2))
    trainer, thawed = trainer_of(model), trainer_of(model.requires_grad_(True))
    relative = trainer.replace(model=thawed.model, optimizer=thawed.optimizer)

    def batches():
        for _ in range(4):
            yield XS, XS
            _ = relative.step(XS, XS)

    fitted, _ = trainer.fit(batches(), steps=4, progress=False)
    assert has_same_base(fitted.model, model) and not base_arrays(model)[0].is_deleted()


class Rewinds(ptn.Module):
    """Each step sets a buffer to the very array of a frozen parameter."""

    def __init__(self):
        self.fc = nn.Linear(4, 4)
        self.start = nn.Parameter(jnp.arange(4), requires_grad=False)
        self.offset = nn.Buffer(jnp.zeros(4, int))

    def forward(self, x):
        y = self.fc(x) + self.offset[None]
        self.offset = self.start
        return y


@pytest.mark.parametrize("shared", [False, True])
def test_a_buffer_that_takes_a_frozen_parameter_gets_its_own_copy(shared):
    model = filled(nn.Ensemble(Rewinds(), 2, share_frozen=True) if shared else Rewinds())
    after = trainer_of(model).fit((XS, XS), batch_size=2, progress=False)[0].model
    layer = after.members if shared else after
    assert layer.offset.tolist() == ([[0, 1, 2, 3]] * 2 if shared else [0, 1, 2, 3])
    assert not any(array.is_deleted() for array in jax.tree.leaves(model))


def test_a_frozen_parameter_that_a_step_writes_is_written_unless_it_is_shared():
    table = nn.Embedding.from_pretrained(jnp.full((2, 4), 2.0), max_norm=1)
    model = nn.Sequential(table, filled(nn.Linear(4, 4)))
    after = trainer_of(model).step(np.array([0]), XS[:1])[0].model
    close(after[0].weight[:, 0], [0.5, 2])
    ensemble = nn.Ensemble([model] * 2, in_axes=0, share_frozen=True)
    ids = np.array([[0], [1]])
    close(ensemble.step(ids)[0].members[0].weight[..., 0], [[0.5, 2], [2, 0.5]])
    with pytest.raises(ValueError, match=r"A step writes members\.0\.weight"):
        _ = trainer_of(ensemble.replace(in_axes=(0, None))).step(ids, XS[:1])


def test_members_on_their_own_devices_each_get_the_shared_base():
    model = filled(nn.Ensemble(lora(filled(nn.Linear(4, 4)), rank=2), 2, share_frozen=True))
    mesh = jax.make_mesh((1, 2), ("data", "members"))
    after, losses = trainer_of(model, mesh=mesh, sharding={"*": jax.P("members")}).step(XS, XS)
    expected, expected_losses = trainer_of(model).step(XS, XS)
    close(losses, expected_losses)
    jax.tree.map(close, after.model, expected.model)
    assert not after.model.members.lora_A.sharding.is_fully_replicated


def test_adapting_an_ensemble_that_shares_its_base_gives_each_member_an_adapter():
    base = filled(nn.Scan(nn.Linear(4, 4), 2)).requires_grad_(False)
    tuned = filled(lora(nn.Ensemble([base] * 3, share_frozen=True), rank=1))
    assert tuned.members.block.lora_A.shape == (3, 2, 1, 4)
    assert {len(array) for array in base_arrays(tuned)} == {1}
    close(call(tuned, XS)[2], call(tuned[2], XS))


def test_members_hold_the_base_once_and_run_as_they_do_alone():
    ensemble = together()
    assert {len(array) for array in base_arrays(ensemble)} == {1}
    after, outputs = jax.jit(lambda model: model.step(XS))(ensemble)
    assert {len(array) for array in base_arrays(after)} == {1}
    alone, output = jax.jit(lambda model: model.step(XS))(adapters()[2])
    close(outputs[2], output)
    jax.tree.map(close, after[2], alone)
    assert ptn.tree_equal(ptn.unstack(ensemble.members), adapters())
    assert ptn.tree_equal(ensemble[1:][0], adapters()[1])
    close(call(merge_lora(ensemble).eval(), XS), call(ensemble.eval(), XS))
    close(ptn.inspect(ensemble.eval(), XS).output, call(ensemble.eval(), XS))


def test_init_draws_an_adapter_for_each_member():
    ensemble = nn.Ensemble(lora(filled(nn.Linear(4, 3)), rank=2), 3, share_frozen=True).init(0)
    stack = ensemble.members
    assert stack.state_dict()["weight"].shape == (1, 3, 4) and stack.lora_A.shape == (3, 2, 4)
    assert len(np.unique(stack.lora_A)) == 24
    assert ptn.summary(ensemble, XS).parameters == 15 + 3 * 14


def test_each_member_learns_what_it_would_alone_and_can_be_selected(tmp_path):
    trainer, losses = trainer_of(together()).step(XS, XS)
    assert has_same_base(trainer.model, together())
    trainer = trainer.select([2]).select([0, 0, 0])
    assert has_same_base(trainer.model, together())
    trainer, _ = trainer.step(XS, XS)
    alone, loss = trainer_of(adapters()[2]).step(XS, XS)
    close(losses[2], loss)
    jax.tree.map(close, trainer.model[1], alone.step(XS, XS)[0].model)
    ptn.save(tmp_path / "run.safetensors", trainer)
    assert ptn.tree_equal(ptn.load(tmp_path / "run.safetensors", trainer_of(together())), trainer)


def test_members_that_stop_early_or_diverge_still_share_the_base():
    model = nn.Ensemble(lora(filled(nn.Linear(4, 4)), rank=2), 3, share_frozen=True)
    rule = optax.inject_hyperparams(optax.sgd)(0.1)
    trainer = ptn.Trainer(filled(model), rule, loss=F.mse_loss, ema=0.5)
    trainer = trainer.with_hyperparams(learning_rate=jnp.array([0.01, 0, 1e30]))
    stopping = callbacks.EarlyStopping("val_loss", patience=1, restore_best=True)
    after, history = trainer.fit(
        (XS, XS),
        epochs=4,
        validation=(XS, XS),
        callbacks=stopping,
        nonfinite="retire",
        progress=False,
    )
    assert sorted(history.retired) == [1, 2] and has_same_base(after.model, trainer.model)
    assert history["val_loss"][-1][0] < history["val_loss"][0][0]


def test_what_cannot_be_shared_is_refused():
    others = [filled(lora(nn.Linear(4, 4)), seed) for seed in range(2)]
    with pytest.raises(ValueError, match="Cannot share weight, which is frozen but differs"):
        nn.Ensemble(others, share_frozen=True)
    with pytest.raises(ValueError, match=r"members\.0\.bias has one row"):
        trainer_of(together().requires_grad_(True))
