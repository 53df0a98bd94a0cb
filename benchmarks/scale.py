"""Measure what Ensemble, Scan, Remat and accumulate save. Prints Markdown."""

import functools
import itertools
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pytreenet as ptn
from benchmarks.parts import run_parts
from benchmarks.timing import interleaved, milliseconds, print_header, print_row, seconds
from pytreenet import nn
from pytreenet.nn import functional as F

MLPS = [((1, 16, 16, 1), 16), ((8, 32, 32, 1), 32), ((8, 64, 64, 1), 64)]  # widths and batch
COLUMNS = "`Ensemble`, ms", "a loop, ms", "speed-up"

# This takes a trainer, a batch and a number of steps. It gives the next trainer and its last loss.
Way = Callable[[ptn.Trainer, jax.Array, jax.Array, int], tuple[ptn.Trainer, object]]


def by_step(trainer: ptn.Trainer, x: jax.Array, y: jax.Array, steps: int) -> tuple:
    for _ in range(steps):
        trainer, loss = trainer.step(x, y)
    return trainer, loss


def by_fit(trainer: ptn.Trainer, x: jax.Array, y: jax.Array, steps: int) -> tuple:
    data = np.tile(x, (steps, 1)), np.tile(y, (steps, 1))
    trainer, history = trainer.fit(data, batch_size=len(x), shuffle=False, progress=False)
    return trainer, history.step_losses[-1]


def ensembles(rounds: int) -> None:
    """One Adam step of 64 networks, and a wait for its results."""
    print_header("64 MLPs", "batch", *COLUMNS)
    for sizes, batch in MLPS:
        print_row(
            "-".join(map(str, sizes)), batch, *beside_a_loop(sizes, batch, by_step, 1, rounds)
        )


def ensemble_runs(rounds: int) -> None:
    """Many steps of the largest of those networks. The loop finishes one before the next."""
    print_header("each trainer", *COLUMNS)
    for name, way, steps in [
        ("20 calls of `step`", by_step, 20),
        ("`fit`, 200 steps", by_fit, 200),
    ]:
        print_row(name, *beside_a_loop(*MLPS[-1], way, steps, min(rounds, 3)))


def beside_a_loop(
    sizes: tuple[int, ...], batch: int, way: Way, steps: int, rounds: int
) -> tuple[str, ...]:
    """The `COLUMNS`, for each step of all 64. The loop's trainers share one compiled step."""
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(sizes)]
    mlp = nn.Sequential(*[layer for pair in layers for layer in pair][:-1])
    x = jax.random.normal(jax.random.key(0), (batch, sizes[0]))
    y = jnp.sin(x.sum(1, keepdims=True))
    ensemble = nn.Ensemble(mlp, 64).init(0)
    one = ptn.Trainer(ensemble[0], optax.adam(1e-3), loss=F.mse_loss)
    state = {
        "together": [ptn.Trainer(ensemble, optax.adam(1e-3), loss=F.mse_loss)],
        "loop": [one.replace(model=member) for member in ensemble],
    }

    def advance(trainers: list[ptn.Trainer], steps: int) -> object:
        trainers[:], losses = zip(*(way(trainer, x, y, steps) for trainer in trainers), strict=True)
        return jax.block_until_ready(losses)

    if not np.allclose(*(np.ravel(advance(each, 3)) for each in state.values()), atol=1e-4):
        raise SystemExit("The ensemble and the loop give different losses.")
    calls = {name: functools.partial(advance, each, steps) for name, each in state.items()}
    together, loop = interleaved(calls, rounds, 0.3).values()
    return milliseconds(together / steps), milliseconds(loop / steps), f"{loop / together:.1f}x"


BLOCK = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)


def compiled_step(body: ptn.Module, x: jax.Array, accumulate: int = 1) -> jax.stages.Compiled:
    def start() -> ptn.Trainer:
        return ptn.Trainer(body.init(0), optax.adam(1e-3), loss=F.mse_loss, accumulate=accumulate)

    trainer = jax.eval_shape(start)
    return jax.jit(lambda t, x: t.step(x, x), donate_argnums=0).lower(trainer, x).compile()


def unrolled(n: int, wrap=lambda block: block) -> nn.Sequential:
    return nn.Sequential(*[wrap(BLOCK)] * n)


def depth(rounds: int) -> None:
    """Seconds to trace and compile a training step, with JAX's caches cleared."""
    print_header("blocks", "`Scan`, s", "`Sequential`, s")
    x, times = jnp.ones((8, 64, 128)), {n: [] for n in (4, 16, 64)}

    def measure(body: ptn.Module) -> float:
        jax.clear_caches()
        return seconds(lambda: compiled_step(body, x))

    for _ in range(min(rounds, 3)):
        for n, taken in times.items():
            taken.append(measure(nn.Scan(BLOCK, n)))
    for n, taken in times.items():
        plain = f"{measure(unrolled(n)):.1f}" if n <= 16 else "-"
        print_row(n, f"{statistics.median(taken):.1f}", plain)


def memory(rounds: int) -> None:
    """XLA's temporary memory for a training step of 12 blocks, and the step's time."""
    print_header("12 blocks", "temporary memory, MiB", "step, ms")
    x = jax.random.normal(jax.random.key(0), (16, 128, 128))
    variants = {
        "`Sequential`": (unrolled(12), 1),
        "`Sequential` of `Remat`": (unrolled(12, nn.Remat), 1),
        "`Scan`": (nn.Scan(BLOCK, 12), 1),
        "`Scan` of `Remat`": (nn.Scan(nn.Remat(BLOCK), 12), 1),
        "`Scan`, `accumulate=4`": (nn.Scan(BLOCK, 12), 4),
    }
    steps, calls = {}, {}
    for name, (body, parts) in variants.items():
        steps[name] = compiled_step(body, x, parts)
        held = [ptn.Trainer(body.init(0), optax.adam(1e-3), loss=F.mse_loss, accumulate=parts)]

        def call(step: jax.stages.Compiled = steps[name], held: list = held) -> None:
            held[0], _ = jax.block_until_ready(step(held[0], x))

        calls[name] = call
    for name, time in interleaved(calls, min(rounds, 3), 0).items():
        size = steps[name].memory_analysis().temp_size_in_bytes
        print_row(name, f"{size / 2**20:.0f}", milliseconds(time))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (ensembles, ensemble_runs, depth, memory)}
    run_parts("scale", __doc__, parts, rounds=7)
