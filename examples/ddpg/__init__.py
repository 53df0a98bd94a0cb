"""Deep deterministic policy gradients (Lillicrap et al., 2016) on a pendulum."""

from examples.ddpg.agent import Actor, Agent, Critic, Settings
from examples.ddpg.evaluation import evaluate
from examples.ddpg.pendulum import Pendulum
from examples.ddpg.replay import Replay, Transition
from examples.ddpg.training import resume, train

__all__ = [
    "Actor",
    "Agent",
    "Critic",
    "Pendulum",
    "Replay",
    "Settings",
    "Transition",
    "evaluate",
    "resume",
    "train",
]
