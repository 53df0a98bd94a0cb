"""DDPG's steps a second on the pendulum, beside Stable-Baselines3. Prints Markdown."""

import argparse
import dataclasses
import os
import subprocess
import sys
from collections.abc import Callable

import jax
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise

from benchmarks.__main__ import KEEP_HEAP, describe_machine
from benchmarks.timing import interleaved, print_header, print_row
from examples.ddpg import Settings, resume, train
from examples.ddpg.pendulum import EPISODE_STEPS

# Plays more episodes, and gives the number of updates so far.
Player = Callable[[int], int]


def ours(settings: Settings) -> Player:
    agent, _ = train(0, 0, settings)
    key = jax.random.key(1)

    def play(episodes: int) -> int:
        nonlocal agent, key
        key, next_key = jax.random.split(key)
        agent, _ = jax.block_until_ready(resume(agent, next_key, episodes))
        return int(agent.actor_optimizer.state[0].count)

    return play


def theirs(settings: Settings, **adam: bool) -> Player:
    model = stable_baselines3.DDPG(
        "MlpPolicy",
        "Pendulum-v1",
        learning_rate=settings.learning_rate,
        buffer_size=settings.capacity,
        learning_starts=settings.warmup,
        batch_size=settings.batch_size,
        tau=settings.tau,
        gamma=settings.gamma,
        train_freq=1,
        gradient_steps=1,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, settings.noise)),
        policy_kwargs={"net_arch": list(settings.hidden), "optimizer_kwargs": adam},
        seed=0,
        device="cpu",
    )
    model.set_logger(Logger(None, []))  # the default one makes a folder at each call

    def play(episodes: int) -> int:
        model.learn(episodes * EPISODE_STEPS, reset_num_timesteps=False)
        states = model.actor.optimizer.state.values()
        return max((int(state["step"]) for state in states), default=0)

    return play


def rates(settings: Settings, learning: bool, episodes: int, rounds: int) -> list[float]:
    """Steps a second over calls of `episodes` episodes, before the warm-up ends or after it."""
    if not learning:
        settings = dataclasses.replace(settings, warmup=2**31 - 1)
    players = [ours(settings), theirs(settings), theirs(settings, fused=True)]
    steps = episodes * EPISODE_STEPS
    for play in players:
        if learning:
            play(settings.warmup // EPISODE_STEPS)
        if (updates := play(episodes)) != (expected := steps if learning else 0):
            raise SystemExit(f"Expected {expected} updates in {steps} steps, got {updates}.")
    calls = {play: lambda play=play: play(episodes) for play in players}
    return [steps / time for time in interleaved(calls, rounds, 0).values()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ddpg", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds (default 5)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if any(name not in os.environ for name in KEEP_HEAP):
        command = [sys.executable, *sys.orig_argv[1:]]
        sys.exit(subprocess.call(command, env=KEEP_HEAP | dict(os.environ)))

    jax.config.update("jax_platforms", "cpu")
    print(f"{describe_machine()}; stable-baselines3 {stable_baselines3.__version__}")
    print(f"on {torch.get_num_threads()} threads. Steps a second, without compilation.")
    print_header("steps", "pytreenet", "SB3", "SB3, fused Adam", "speed-up over the better")
    for title, learning, episodes in ("warm-up", False, 10), ("learning", True, 1):
        own, *peers = row = rates(Settings(), learning, episodes, options.rounds)
        print_row(title, *(f"{rate:,.0f}" for rate in row), f"{own / max(peers):.2f}x")


if __name__ == "__main__":
    main()
