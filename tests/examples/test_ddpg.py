import re

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import pytreenet as ptn
from examples.ddpg import Agent, Pendulum, Replay, Settings, Transition, evaluate, train
from examples.ddpg import __main__ as command

pytestmark = pytest.mark.long

# No other array has an axis of 397, so the buffer can be found in a compiled program.
SMALL = Settings(hidden=(6,), gamma=0.9, tau=0.25, batch_size=5, capacity=397, warmup=350)
EXAMPLE = Transition(jnp.zeros(3), jnp.zeros(1), jnp.zeros(()), jnp.zeros(3))
SEEDS = np.arange(2, dtype=np.int32)


def test_the_pendulum_moves_as_gymnasiums_does():
    rng = np.random.default_rng(0)
    angles, speeds, torques = rng.uniform(-1, 1, (3, 300)).astype("float32") * [[10], [8], [3]]
    step = jax.jit(jax.vmap(Pendulum.step))
    worlds, rewards = step(Pendulum(angles, speeds), jnp.asarray(torques[:, None]))
    states = np.asarray(jax.jit(jax.vmap(Pendulum.observe))(worlds))

    theirs, expected = gymnasium.make("Pendulum-v1").unwrapped, []
    for angle, speed, torque in zip(angles, speeds, torques, strict=True):
        theirs.state = np.array([angle, speed])
        state, reward, *_ = theirs.step(np.array([torque]))
        expected.append([*state, reward])
    assert_allclose(np.column_stack([states, rewards]), expected, atol=2e-5)
    assert {-8, 8} <= set(states[:, 2])  # both speed limits were met


def test_episodes_start_over_gymnasiums_range():
    worlds = jax.jit(jax.vmap(Pendulum.random))(jax.random.split(jax.random.key(0), 4000))
    quantiles = np.linspace(0, 1, 5)
    assert_allclose(np.quantile(worlds.angle, quantiles) / np.pi, 2 * quantiles - 1, atol=0.06)
    assert_allclose(np.quantile(worlds.speed, quantiles), 2 * quantiles - 1, atol=0.06)
    assert abs(np.corrcoef(worlds.angle, worlds.speed)[0, 1]) < 0.06


def numbered(n):
    return Transition(*(np.full(x.shape, n + 100 * i, "float32") for i, x in enumerate(EXAMPLE)))


@pytest.mark.parametrize(("added", "kept"), [(2, {1, 2}), (4, {1, 2, 3, 4}), (6, {3, 4, 5, 6})])
def test_the_replay_buffer_draws_whole_transitions_from_the_latest(added, kept):
    empty = replay = Replay(EXAMPLE, 4)
    for n in range(1, added + 1):
        replay = replay.add(numbered(n))
    batch = replay.sample(jax.random.key(0), 200)
    numbers = np.asarray(batch.state)[:, 0]
    assert set(numbers) == kept
    for drawn, expected in zip(batch, zip(*map(numbered, numbers), strict=True), strict=True):
        assert_array_equal(drawn, np.stack(expected), strict=True)
    assert all(np.isnan(x).all() for x in empty.sample(jax.random.key(0), 200))


def test_the_replay_buffer_does_not_broadcast():
    with pytest.raises(ValueError, match=r"next_state of shape \(3,\), got \(1,\)"):
        Replay(EXAMPLE, 4).add(EXAMPLE._replace(next_state=jnp.ones(1)))


@pytest.mark.parametrize("bad", [{"capacity": 0}, {"batch_size": 0}, {"gamma": 1.1}, {"tau": -1}])
def test_a_setting_out_of_range_is_refused(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        Settings(**bad)


@pytest.fixture(scope="module")
def new():
    return jax.jit(lambda key: Agent(key, EXAMPLE, SMALL))(jax.random.key(0))


@pytest.fixture(scope="module")
def update(new):
    """An agent whose targets are unlike its networks, a batch, and the agent that it leads to."""
    rng = np.random.default_rng(0)

    def draw(x, *batch):
        return rng.normal(0, 0.5, (*batch, *x.shape)).astype("float32")

    actor, critic = jax.tree.map(draw, (new.actor, new.critic))
    before = new.replace(actor_target=actor, critic_target=critic)
    batch = Transition(*(jnp.asarray(draw(x, 5)) for x in EXAMPLE))
    return before, batch, jax.jit(Agent.learn)(before, batch)


def weights(network):
    return {name: np.array(x, float) for name, x in network.state_dict().items()}


def mlp(w, x):
    hidden = np.maximum(np.asarray(x) @ w["body.0.weight"].T + w["body.0.bias"], 0)
    return hidden @ w["head.weight"].T + w["head.bias"]


def act(w, state):
    return np.tanh(mlp(w, state))


def judge(w, state, action):
    return mlp(w, np.hstack([state, action]))[:, 0]


def target_values(agent, batch):
    action = act(weights(agent.actor_target), batch.next_state)
    future = judge(weights(agent.critic_target), batch.next_state, action)
    return np.asarray(batch.reward) + 0.9 * future


def slope(loss, w, name):
    nudges = 1e-6 * np.eye(w[name].size).reshape(-1, *w[name].shape)
    rises = [loss(w | {name: w[name] + d}) - loss(w | {name: w[name] - d}) for d in nudges]
    return np.reshape(rises, w[name].shape) / 2e-6


def test_targets_start_equal_to_their_networks(new):
    assert ptn.tree_equal((new.actor, new.critic), (new.actor_target, new.critic_target))


def test_target_values_come_from_the_target_networks(update):
    before, batch, _ = update
    values = jax.jit(Agent.target_values)(before, batch)
    assert_allclose(values, target_values(before, batch), atol=1e-6)


@pytest.mark.parametrize("part", ["critic", "actor"])
def test_each_network_takes_an_adam_step_down_its_own_loss(update, part):
    before, batch, after = update
    values, critic = target_values(before, batch), weights(after.critic)
    loss = {
        "critic": lambda w: np.mean((judge(w, batch.state, batch.action) - values) ** 2),
        "actor": lambda w: -np.mean(judge(critic, batch.state, act(w, batch.state))),
    }[part]
    old, moved = weights(getattr(before, part)), weights(getattr(after, part))
    momentum = getattr(after, f"{part}_optimizer").state[0].mu
    for name in old:
        gradient = slope(loss, old, name)
        assert gradient.any()
        assert_allclose(momentum[name], 0.1 * gradient, rtol=1e-4, atol=1e-8)
        assert_allclose(moved[name], old[name] - 1e-3 * np.sign(gradient), atol=1e-5)


@pytest.mark.parametrize("part", ["critic", "actor"])
def test_a_target_moves_a_share_of_the_way_to_its_updated_network(update, part):
    before, _, after = update
    old, network = weights(getattr(before, f"{part}_target")), weights(getattr(after, part))
    for name, moved in weights(getattr(after, f"{part}_target")).items():
        assert_allclose(moved, 0.75 * old[name] + 0.25 * network[name], atol=1e-6)


def test_actions_are_uniform_during_the_warmup_and_then_noisy_around_the_actors(new):
    states, explore = np.full((4000, 3), 0.1, "float32"), jax.jit(lambda a, x: a(x, rng=0))
    cold, warm = (
        np.asarray(explore(new.with_arrays({"replay.count": np.int32(n)}), states))
        for n in (349, 350)
    )
    assert_allclose(np.quantile(cold, [0, 0.25, 0.5, 1]), [-1, -0.5, 0, 1], atol=0.06)
    noise = warm - act(weights(new.actor), states)
    assert_allclose([noise.mean(), noise.std()], [0, 0.1], atol=0.01)

    eager = new.with_arrays({"replay.count": np.int32(350), "actor.head.bias": jnp.full(1, 9.0)})
    assert explore(eager, states).max() == 1


@pytest.fixture(scope="module")
def alone():
    return jax.jit(lambda seed: train(seed, 2, SMALL)).lower(SEEDS[0]).compile()


@pytest.fixture(scope="module")
def together():
    return jax.jit(jax.vmap(lambda seed: train(seed, 2, SMALL))).lower(SEEDS).compile()


def test_a_run_stores_its_steps_and_learns_once_for_each_after_the_warmup(alone):
    agent, returns = alone(SEEDS[0])
    assert agent.replay.count == 400
    assert agent.actor_optimizer.state[0].count == agent.critic_optimizer.state[0].count == 50

    state, action, reward, next_state = (
        np.roll(x, -3, 0) for x in map(np.array, agent.replay.rows)
    )
    steps = np.arange(3, 400)  # the first three were overwritten
    assert list(steps[1:][abs(state[1:] - next_state[:-1]).max(1) > 1e-6]) == [200]
    assert_allclose(returns[1], reward[steps >= 200].sum(), rtol=1e-5)
    speed = state[:, 2] + 0.05 * (15 * state[:, 1] + 3 * 2 * action[:, 0])
    assert_allclose(next_state[:, 2], speed.clip(-8, 8), atol=1e-5)


def test_a_vmap_over_seeds_equals_each_seed_alone(alone, together):
    runs = jax.tree.map(np.asarray, together(SEEDS))
    for seed in SEEDS:
        for many, one in zip(*map(jax.tree.leaves, (runs, alone(seed))), strict=True):
            assert_allclose(many[seed], one, rtol=1e-4, atol=1e-4)
    assert abs(runs[1][0] - runs[1][1]).min() > 1


def test_a_run_is_one_scan_over_every_step():
    program = str(jax.make_jaxpr(lambda seed: train(seed, 2, SMALL))(SEEDS[0]))
    assert program.count("scan[") == 1 and re.findall(r"length=(\d+)", program) == ["400"]
    assert "while[" not in program and "callback" not in program


def buffer_operations(compiled):
    """The operations that give an array of the buffer's size, in the loops of a program."""
    text = compiled.as_text()
    blocks = dict(re.findall(r"^(%\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))
    reached = re.findall(r"body=(%[\w.-]+)", text)
    for name in reached:
        reached += set(re.findall(r"%[\w.-]+", blocks[name])) & blocks.keys() - set(reached)
    loops = "".join(blocks[name] for name in reached)
    found = set(re.findall(r"= \w+\[(?:\d+,)*397\b\S* ([\w-]+)\(", loops))
    return found - {"parameter", "get-tuple-element", "bitcast", "fusion"}  # these write nothing


@pytest.mark.parametrize("program", ["alone", "together"])
def test_the_loop_updates_the_buffer_in_place(program, request):
    assert buffer_operations(request.getfixturevalue(program)) == {"dynamic-update-slice"}


def test_a_loop_that_keeps_the_old_buffer_is_seen_to_copy_it():
    def step(replays, _):
        return (replays[0].add(numbered(1)), replays[0]), None

    wasteful = jax.jit(lambda replay: lax.scan(step, (replay, replay), length=9))
    assert "copy" in buffer_operations(wasteful.lower(Replay(EXAMPLE, 397)).compile())


def test_scores_are_those_of_gymnasiums_episodes_played_one_by_one():
    expected = []
    for seed in range(3):
        world, total, over = gymnasium.make("Pendulum-v1"), 0, False
        state, _ = world.reset(seed=seed)
        while not over:
            state, reward, _, over, _ = world.step(-state[2:] / 4)
            total += reward
        expected.append(total)
    assert_allclose(evaluate(lambda states: -states[:, 2:] / 8, 3), expected, rtol=1e-5)


def test_the_command_prints_the_score_of_the_agent_that_it_trains(alone, monkeypatch, capsys):
    monkeypatch.setattr(command, "Settings", lambda: SMALL)
    command.main(["--seed", "1", "--episodes", "2"])
    agent, returns = alone(SEEDS[1])
    printed = capsys.readouterr().out
    assert f"mean return {returns.mean():5.0f}" in printed
    assert f"100 episodes: {evaluate(agent.actor).mean():.1f}," in printed


def test_the_command_refuses_a_run_that_would_never_learn(capsys):
    with pytest.raises(SystemExit):
        command.main(["--episodes", "50"])
    assert "learning starts after 50 episodes" in capsys.readouterr().err
