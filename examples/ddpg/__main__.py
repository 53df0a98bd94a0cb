"""Train DDPG on a pendulum, and score it on Gymnasium's Pendulum-v1."""

import argparse
import time

import numpy as np

from examples.ddpg import Settings, evaluate, train
from examples.ddpg.pendulum import EPISODE_STEPS


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.ddpg", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="(default 0)")
    parser.add_argument("--episodes", type=int, default=100, help="of 200 steps (default 100)")
    options = parser.parse_args(argv)
    settings = Settings()
    random_episodes = settings.warmup // EPISODE_STEPS
    if options.episodes <= random_episodes:
        parser.error(f"learning starts after {random_episodes} episodes. Raise --episodes.")

    steps = options.episodes * EPISODE_STEPS
    print(f"Training seed {options.seed} for {steps:,} steps", flush=True)
    start = time.perf_counter()
    agent, returns = train(options.seed, options.episodes, settings)
    for first in range(0, options.episodes, 10):
        some = np.asarray(returns)[first : first + 10]
        print(f"Episodes {first + 1:3} to {first + len(some):3}: mean return {some.mean():5.0f}")
    print(f"Compiled and trained in {time.perf_counter() - start:.0f} s")

    scores = evaluate(agent.actor)
    print(f"Pendulum-v1, {len(scores)} episodes: {scores.mean():.1f}, deviation {scores.std():.0f}")


if __name__ == "__main__":
    main()
