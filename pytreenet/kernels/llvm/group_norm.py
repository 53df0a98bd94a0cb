"""Group norm of channels-last images, with the activation after it if there is one.

With `unit = (x - mean) * scale` and `scale = 1 / sqrt(var + eps)`, and with means over a group:

    y  = activation(z),   where z = unit * weight + bias
    dx = scale * (g - mean(g) - unit * mean(g * unit)),   where g = dy * activation'(z) * weight

Each direction is two passes over an example: one sums each channel, and one writes the result.
Where there are enough examples and one fits in the cache, a task does both passes for its own.

The variance is `mean(d^2) - mean(d)^2`, for the distances d from the mean of the first eighth of
the group. That mean is within `sqrt(7)` deviations of the true one, so the subtraction loses three
bits at most, however far from zero x lies.
"""

from collections.abc import Sequence

from pytreenet.kernels.llvm.activations import Activation, activate, pull_back
from pytreenet.kernels.llvm.functions import maximum, sqrt
from pytreenet.kernels.llvm.group_layout import Layout
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Int, Vector, ceil_div


def group_norm(
    p: Program,
    x: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    *,
    groups: int,
    eps: float,
    activation: Activation | None,
) -> None:
    """Gives y, and the mean and the variance as `(N, groups)`."""
    layout = Layout(p, x.shape, groups)
    y, means, variances = p.output(x.shape), *(p.output((layout.batch, groups)) for _ in range(2))
    lines, sums = layout.lines(4), layout.sums()
    first, second = p.private(groups), p.private(groups)

    def guess_mean(image: Int) -> None:
        guess, sample, *_ = lines(image)
        rows = ceil_div(layout.rows, 8)
        layout.sum_rows([sample], image, (0, rows), lambda at, _, count: [x.load(at, count)])
        layout.sum_groups(first, sample)
        for at, count in p.blocks(groups, p.width):
            mean = first.load(at, count) / (rows * layout.fold * layout.each)
            means.store(image * groups + at, mean, count)
        layout.spread_groups(guess, means.at(image * groups))

    def sum_distances(image: Int, part: Int) -> None:
        guess = lines(image)[0]

        def terms(at: Int, column: Int, count: int) -> list[Vector]:
            distance = x.load(at, count) - guess.load(column, count)
            return [distance, distance * distance]

        layout.sum_rows(sums(image, part), image, layout.rows_of(part), terms)

    def find_statistics(image: Int) -> None:
        distances, squares = layout.sum_parts(lambda part: sums(image, part))
        layout.sum_groups(first, distances)
        layout.sum_groups(second, squares)
        mean, var = means.at(image * groups), variances.at(image * groups)
        for at, count in p.blocks(groups, p.width):
            shift, square = (s.load(at, count) / (layout.size // groups) for s in (first, second))
            mean.store(at, mean.load(at, count) + shift, count)
            var.store(at, maximum(0.0, square - shift * shift), count)
        _spread_all(layout, lines(image), mean, var, weight, bias, eps)

    def write(image: Int, part: Int) -> None:
        of_image = lines(image)
        for at, column, count in layout.elements(image, part):
            mean, scale, gain, shift = (line.load(column, count) for line in of_image)
            z = (x.load(at, count) - mean) * scale * gain + shift
            y.store(at, activate(activation, z), count)

    layout.run((guess_mean, sum_distances), (find_statistics, write))


def _spread_all(
    layout: Layout,
    lines: Sequence[Buffer],
    mean: Buffer,
    var: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    eps: float,
) -> None:
    """Fill four lines with the mean, the scale, the weight and the bias."""
    layout.spread_groups(lines[0], mean)
    layout.spread_groups(lines[1], var)
    for column, count in layout.vectors():
        lines[1].store(column, 1.0 / sqrt(lines[1].load(column, count) + eps), count)
    layout.spread_affine(lines[2:4], weight, bias)


def group_norm_grad(
    p: Program,
    dy: Buffer,
    x: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    means: Buffer,
    variances: Buffer,
    d_means: Buffer | None,
    d_variances: Buffer | None,
    *,
    eps: float,
    activation: Activation | None,
) -> None:
    """Gives dx, and each example's part of the weight's and the bias's gradients, as `(N, C)`."""
    groups = means.shape[1]
    layout = Layout(p, x.shape, groups)
    dx = p.output(x.shape, reuse=dy)
    d_weight, d_bias = (p.output((layout.batch, layout.channels)) for _ in range(2))
    lines, sums, of_groups = layout.lines(6), layout.sums(), p.private(groups)

    def spread(image: Int) -> None:
        mean, var = means.at(image * groups), variances.at(image * groups)
        _spread_all(layout, lines(image), mean, var, weight, bias, eps)

    def sum_changes(image: Int, part: Int) -> None:
        of_image = lines(image)[:4]

        def terms(at: Int, column: Int, count: int) -> list[Vector]:
            mean, scale, gain, shift = (line.load(column, count) for line in of_image)
            unit = (x.load(at, count) - mean) * scale
            dz = pull_back(activation, unit * gain + shift, dy.load(at, count))
            if activation:  # dx holds dz until the second pass.
                dx.store(at, dz, count)
            return [dz, dz * unit]

        layout.sum_rows(sums(image, part), image, layout.rows_of(part), terms)

    def find_coefficients(image: Int) -> None:
        """Fill in the lines of `dx = dz * scale * weight + offset + slope * (x - mean)`."""
        _, scales, gains, _, offsets, slopes = lines(image)
        changes, products = layout.sum_parts(lambda part: sums(image, part))
        layout.sum_folds(d_bias.at(image * layout.channels), changes)
        layout.sum_folds(d_weight.at(image * layout.channels), products)
        for column, count in layout.vectors():
            scale = scales.load(column, count)
            factor = scale * gains.load(column, count)
            gains.store(column, factor, count)
            changes.store(column, changes.load(column) * factor)
            products.store(column, products.load(column) * factor * scale)
        # The gradients of the outputs `mean` and `var` add `(d_mean + 2 d_var (x - mean)) / n`.
        cases = (offsets, changes, d_means, 1.0), (slopes, products, d_variances, 2.0)
        for line, summed, given, times in cases:
            layout.sum_groups(of_groups, summed)
            for at, count in p.blocks(groups, p.width):
                value = -of_groups.load(at, count)
                if given is not None:
                    value += given.load(image * groups + at, count) * times
                of_groups.store(at, value / (layout.size // groups), count)
            layout.spread_groups(line, of_groups)

    def write(image: Int, part: Int) -> None:
        of_image = lines(image)
        for at, column, count in layout.elements(image, part):
            mean, _, factor, _, offset, slope = (line.load(column, count) for line in of_image)
            dz = (dx if activation else dy).load(at, count)
            dx.store(at, dz * factor + ((x.load(at, count) - mean) * slope + offset), count)

    layout.run((spread, sum_changes), (find_coefficients, write))
