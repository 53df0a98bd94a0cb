"""Train a narrow Faster R-CNN on pictures of shapes, and score it on unseen ones."""

import argparse
import time

import jax
import numpy as np

from examples.faster_rcnn import NARROW, FasterRCNN, Shapes, evaluate, train


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"give 1 or more, not {text}")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.faster_rcnn", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="(default 0)")
    parser.add_argument(
        "--steps", type=positive, default=8000, help="a picture each (default 8000)"
    )
    parser.add_argument("--pictures", type=positive, default=500, help="to score (default 500)")
    options = parser.parse_args(argv)

    start = time.perf_counter()
    initial, recent = FasterRCNN(NARROW, options.seed).init(options.seed), []
    for step, (model, losses) in enumerate(train(initial, options.steps, options.seed), 1):  # noqa: B007
        recent.append(jax.device_get(losses))
        if step % 1000 == 0 or step == options.steps:
            means = (f"{name} {np.mean([each[name] for each in recent]):.3f}" for name in losses)
            print(f"Step {step:5}:", ", ".join(means), flush=True)
            recent.clear()
    print(f"Compiled and trained in {time.perf_counter() - start:.0f} s")

    unseen = Shapes(*NARROW.picture, NARROW.sides, seed=options.seed + 1)
    for threshold in (0.5, 0.75):
        score = evaluate(model, unseen, options.pictures, threshold)
        print(f"IoU {threshold}: recall {score.recall:.3f}, precision {score.precision:.3f}")
    print(f"{options.pictures} pictures, {score.shapes} shapes, {score.detections} detections")


if __name__ == "__main__":
    main()
