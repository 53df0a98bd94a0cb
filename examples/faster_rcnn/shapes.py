"""The data layer: an endless supply of pictures of shapes, with their boxes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import pytreenet as ptn
from examples.faster_rcnn import boxes

CLASSES = ("background", "rectangle", "ellipse", "triangle")


class Batch(NamedTuple):
    data: jax.Array  # (1, 3, height, width)
    im_info: jax.Array  # [[height, width, scale]]
    gt_boxes: jax.Array  # (most, 5): x1, y1, x2, y2, class. A row of zeros is padding


class Shapes(ptn.Module):
    """Gives a new picture at each step: `layer, batch = layer.step()`.

    A picture has 1 to `most` shapes, whose width and height are each drawn from `sides`, in random
    colours under Gaussian noise. It depends on `seed` and `cursor` alone, so a checkpoint resumes
    the stream and another seed gives unseen pictures.
    """

    def __init__(
        self,
        height: int,
        width: int,
        sides: tuple[int, int],
        most: int = 4,
        noise: float = 0.2,
        seed: int = 0,
    ) -> None:
        if not 1 <= sides[0] <= sides[1] <= min(height, width):
            raise ValueError(
                f"Sides of {sides} pixels do not fit a {height}x{width} picture. "
                f"Give sides=(least, most) within 1 to {min(height, width)}."
            )
        self.height, self.width, self.sides = height, width, sides
        self.most, self.noise, self.seed = most, noise, seed
        self.cursor = ptn.Buffer(jnp.zeros((), jnp.int32))

    def forward(self) -> Batch:
        layout, paint = jax.random.split(jax.random.fold_in(jax.random.key(self.seed), self.cursor))
        self.cursor += 1
        gt_boxes = self._place(layout)
        im_info = jnp.array([[self.height, self.width, 1]], jnp.float32)
        return Batch(self._paint(paint, gt_boxes)[None], im_info, gt_boxes)

    def _place(self, key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, 3)
        size = jax.random.randint(keys[0], (self.most, 2), self.sides[0], self.sides[1] + 1)
        room = jnp.array([[self.width, self.height]]) - size
        corner = jax.random.randint(keys[1], (self.most, 2), 0, room + 1)
        kind = jax.random.randint(keys[2], (self.most, 1), 1, len(CLASSES))
        rows = jnp.hstack([corner, corner + size - 1, kind]).astype(jnp.float32)

        # Shapes may overlap, but one is left out if it and an earlier one would hide too much.
        area = size.prod(1)
        hidden = boxes.intersection(rows[:, :4], rows[:, :4]) / jnp.minimum(
            area[:, None], area[None]
        )
        return jnp.where(jnp.tril(hidden > 0.3, -1).any(1, keepdims=True), 0, rows)

    def _paint(self, key: jax.Array, gt_boxes: jax.Array) -> jax.Array:
        keys = jax.random.split(key, 3)
        ground = jax.random.uniform(keys[0], (3, 1, 1), minval=-0.5, maxval=0.5)
        tints = jax.random.normal(keys[1], (self.most, 3, 1, 1))
        tints /= jnp.linalg.norm(tints, axis=1, keepdims=True)  # so that every shape stands out
        picture = jnp.broadcast_to(ground, (3, self.height, self.width))
        y, x = jnp.indices((self.height, self.width))
        for (x1, y1, x2, y2, kind), tint in zip(gt_boxes, tints, strict=True):
            # From -1 to 1 across the box.
            u, v = (2 * x - x1 - x2) / (x2 - x1 + 1), (2 * y - y1 - y2) / (y2 - y1 + 1)
            rectangle = (abs(u) < 1) & (abs(v) < 1)
            ellipse = u**2 + v**2 < 1
            triangle = rectangle & (abs(u) < (v + 1) / 2 + 1 / (x2 - x1 + 1))
            covered = jnp.select([kind == 1, kind == 2, kind == 3], [rectangle, ellipse, triangle])
            picture = jnp.where(covered[None], ground + tint, picture)
        return picture + self.noise * jax.random.normal(keys[2], picture.shape)
