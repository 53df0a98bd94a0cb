"""The Faster R-CNN example, against loops written from the paper's definitions."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from examples.faster_rcnn import Detections, FasterRCNN, Settings, Shapes, boxes, train
from examples.faster_rcnn.evaluation import score
from examples.faster_rcnn.losses import SmoothL1Loss, SoftmaxLoss
from examples.faster_rcnn.rois import RoiPool, RoiTargets
from examples.faster_rcnn.rpn import AnchorTargets, Proposals

pytestmark = pytest.mark.long

NINE = [
    [-84, -40, 99, 55],
    [-176, -88, 191, 103],
    [-360, -184, 375, 199],
    [-56, -56, 71, 71],
    [-120, -120, 135, 135],
    [-248, -248, 263, 263],
    [-36, -80, 51, 95],
    [-80, -168, 95, 183],
    [-168, -344, 183, 359],
]
SCALES = (8, 16, 32)
LOSSES = {"rpn_cls_loss", "rpn_loss_bbox", "loss_cls", "loss_bbox"}
TINY = Settings(
    picture=(64, 96),
    sides=(24, 48),
    conv=(4, 6, 8),
    rpn=8,
    fc=(16, 12),
    scales=(2, 3),
    anchor_samples=16,
    proposals=(40, 12),
    test_proposals=(40, 8),
    roi_samples=8,
)
# The third is padding, placed where it would matter if it counted.
GT_BOXES = np.float32([[30, 40, 200, 150, 2], [250, 90, 310, 280, 1], [200, 8, 327, 135, 0]])
IM_INFO = np.float32([[300, 400, 1]])


@jax.jit
def run(layer, *inputs, rng=0):
    return layer(*inputs, rng=rng)


def iou(a, b):
    across = max(0, min(a[2], b[2]) - max(a[0], b[0]) + 1)
    down = max(0, min(a[3], b[3]) - max(a[1], b[1]) + 1)
    areas = sum((box[2] - box[0] + 1) * (box[3] - box[1] + 1) for box in (a, b))
    return across * down / (areas - across * down)


def encode(a, b):
    w, h = a[2] - a[0] + 1, a[3] - a[1] + 1
    dx, dy = (b[0] + b[2] - a[0] - a[2]) / 2, (b[1] + b[3] - a[1] - a[3]) / 2
    return [dx / w, dy / h, math.log((b[2] - b[0] + 1) / w), math.log((b[3] - b[1] + 1) / h)]


def nms(rows, scores, threshold):
    kept = []
    for i in np.argsort(-np.asarray(scores)):
        if all(iou(rows[i], rows[j]) <= threshold for j in kept):
            kept.append(i)
    return kept


def anchors(rows, columns):
    """Each anchor's box, by its (anchor, row, column)."""
    cells = itertools.product(range(9), range(rows), range(columns))
    return {(a, y, x): np.add(NINE[a], [16 * x, 16 * y] * 2).tolist() for a, y, x in cells}


def random_boxes(count, seed=0):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 100, (count, 2))
    return np.float32(np.hstack([corners, corners + rng.uniform(20, 120, (count, 2))]))


def test_the_nine_anchors_are_the_originals():
    assert boxes.base_anchors(SCALES).tolist() == NINE


def test_iou_counts_both_end_pixels():
    others = np.float32(
        [[0, 0, 9, 4], [5, 0, 14, 4], [9, 4, 9, 4], [10, 0, 19, 4], [20, 9, 30, 12]]
    )
    np.testing.assert_allclose(jax.jit(boxes.iou)(others[:1], others), [[1, 1 / 3, 1 / 50, 0, 0]])


def test_a_box_is_coded_as_centre_shift_and_log_size_ratio():
    box, target = np.float32([[0, 0, 9, 19]]), np.float32([[5, 0, 24, 9]])
    deltas = np.float32([[1, -0.25, math.log(2), math.log(0.5)]])
    np.testing.assert_allclose(jax.jit(boxes.encode)(box, target), deltas, atol=1e-6)
    np.testing.assert_allclose(jax.jit(boxes.decode)(box, deltas), target, atol=1e-5)


@pytest.mark.parametrize("keep", [5, 60])
def test_nms_keeps_what_a_greedy_loop_keeps_and_pads_the_rest(keep):
    rows, scores = random_boxes(50), np.float32(np.random.default_rng(1).normal(size=50))
    expected = nms(rows, scores, 0.4)
    assert 5 < len(expected) < 40
    assert (
        boxes.nms(jnp.asarray(rows), scores, 0.4, keep).tolist() == (expected + [-1] * keep)[:keep]
    )


@pytest.fixture(scope="module")
def unsampled():
    """Labels and targets for every anchor of an 18x24 map."""
    inside = {
        at: box
        for at, box in anchors(18, 24).items()
        if min(box) >= 0 and box[2] < 400 and box[3] < 300
    }
    truth = GT_BOXES[:2].tolist()
    best = [max(iou(box, true) for box in inside.values()) for true in truth]
    assert best[0] > 0.7 > best[1]  # so that both rules are needed
    labels, targets = np.full((9, 18, 24), -1), np.zeros((9, 4, 18, 24))
    for (a, y, x), box in inside.items():
        each = [iou(box, true) for true in truth]
        if max(each) >= 0.7 or each[0] == best[0] or each[1] == best[1]:
            labels[a, y, x] = 1
        elif max(each) < 0.3:
            labels[a, y, x] = 0
        targets[a, :, y, x] = encode(box, truth[np.argmax(each)])
    return labels.reshape(1, 1, -1, 24), targets.reshape(1, 36, 18, 24)


def test_anchors_are_labelled_and_weighted_by_their_overlaps(unsampled):
    labels, targets = unsampled
    blobs = run(AnchorTargets(SCALES, 10_000), np.zeros((1, 18, 18, 24)), GT_BOXES, IM_INFO)
    np.testing.assert_array_equal(blobs.rpn_labels, labels)
    np.testing.assert_allclose(blobs.rpn_bbox_targets, targets, atol=1e-5)
    by_side = labels.reshape(1, 9, 18, 24).repeat(4, axis=1)
    np.testing.assert_array_equal(blobs.rpn_bbox_inside_weights, by_side == 1)
    np.testing.assert_allclose(blobs.rpn_bbox_outside_weights, (by_side >= 0) / (labels >= 0).sum())


def test_the_sample_of_anchors_is_random_and_at_most_half_positive(unsampled):
    assert (unsampled[0] == 1).sum() > 3
    inputs = AnchorTargets(SCALES, 6), np.zeros((1, 18, 18, 24)), GT_BOXES, IM_INFO
    first, second = (np.asarray(run(*inputs, rng=jax.random.key(i)).rpn_labels) for i in (0, 1))
    assert (first == 1).sum() == (first == 0).sum() == 3
    assert (first == unsampled[0])[first >= 0].all()
    assert (first != second).any()


def test_proposals_are_decoded_clipped_filtered_ranked_and_suppressed():
    rng = np.random.default_rng(0)
    chances = np.float32(rng.uniform(size=(1, 18, 4, 6)))
    deltas = np.float32(rng.normal(0, 0.5, (1, 36, 4, 6)))
    candidates = []
    for (a, y, x), (x1, y1, x2, y2) in anchors(4, 6).items():
        dx, dy, dw, dh = deltas[0, 4 * a : 4 * a + 4, y, x]
        w, h = x2 - x1 + 1, y2 - y1 + 1
        centre = np.array([(x1 + x2) / 2 + dx * w, (y1 + y2) / 2 + dy * h])
        reach = (np.exp([dw, dh]) * [w, h] - 1) / 2
        box = np.clip([*(centre - reach), *(centre + reach)], 0, [399, 299] * 2)
        if min(box[2:] - box[:2] + 1) >= 16:
            candidates.append((chances[0, 9 + a, y, x], box))
    assert 80 < len(candidates) < 216
    scores, rows = zip(*sorted(candidates, key=lambda pair: -pair[0])[:80], strict=True)
    expected = [[0, *rows[i]] for i in nms(rows, scores, 0.7)]
    expected += [[-1, 0, 0, 0, 0]] * (80 - len(expected))

    layer = Proposals(SCALES, training=(80, 80), testing=(80, 5))
    np.testing.assert_allclose(run(layer, chances, deltas, IM_INFO), expected, atol=1e-3)
    assert jax.eval_shape(layer.eval(), chances, deltas, IM_INFO).shape == (5, 5)
    slope = jax.jit(jax.grad(lambda deltas: layer(chances, deltas, IM_INFO).sum()))(deltas)
    assert not np.any(slope)


def test_regions_get_their_class_and_its_scaled_targets():
    near, far = [0, 40, 45, 220, 160], [0, 200, 8, 327, 135]
    blobs = run(RoiTargets(3, 12), np.float32([far, near, [-1, 0, 0, 0, 0]]), GT_BOXES)
    assert blobs.labels.tolist() == [2, 2, 1, 0] + [-1] * 8
    true = [[0, *box[:4]] for box in GT_BOXES[:2].tolist()]
    assert blobs.rois.tolist() == [near, *true, far] + [[-1, 0, 0, 0, 0]] * 8
    targets, inside = np.zeros((2, 12, 12))
    targets[0, 8:] = np.divide(encode(near[1:], GT_BOXES[0]), [0.1, 0.1, 0.2, 0.2])
    inside[:2, 8:] = inside[2, 4:8] = 1
    np.testing.assert_allclose(blobs.bbox_targets, targets, atol=1e-5)
    np.testing.assert_array_equal(blobs.bbox_inside_weights, inside)
    np.testing.assert_array_equal(blobs.bbox_outside_weights, inside * 12 / 4)


def test_at_most_a_quarter_of_the_regions_are_objects():
    rois = np.float32([[0, 40, 45, 220, 160]] * 10 + [[0, 0, 0, 20, 20]] * 10)
    labels = run(RoiTargets(3, 8), rois, GT_BOXES).labels
    assert np.sign(labels).tolist() == [1, 1, 0, 0, 0, 0, 0, 0]


def test_roi_pooling_and_its_gradient_match_a_loop():
    rng = np.random.default_rng(0)
    features = np.float32(rng.integers(-9, 4, (1, 3, 11, 17)))  # with ties and negative maxima
    rois = np.float32(
        [
            [0, 0, 0, 271, 175],
            [0, 8, 40, 200, 136],  # halves, which round-to-even would send the other way
            [0, -40, -8, 70, 60],  # partly outside, so with empty bins
            [0, 200, 100, 600, 400],
            [0, 50, 50, 52, 52],  # one cell
            [-1, 0, 0, 0, 0],
        ]
    )
    upstream = np.float32(rng.normal(size=(6, 3, 6, 6)))
    expected, gradient = np.zeros_like(upstream), np.zeros_like(features)
    for r, c, i, j in np.ndindex(5, 3, 6, 6):
        x1, y1, x2, y2 = (int(v / 16 + math.copysign(0.5, v)) for v in rois[r, 1:])
        h, w = y2 - y1 + 1, x2 - x1 + 1
        ys = range(max(y1 + i * h // 6, 0), min(y1 + math.ceil((i + 1) * h / 6), 11))
        xs = range(max(x1 + j * w // 6, 0), min(x1 + math.ceil((j + 1) * w / 6), 17))
        if cells := [(0, c, y, x) for y in ys for x in xs]:
            cell = max(cells, key=features.__getitem__)
            expected[r, c, i, j] = features[cell]
            gradient[cell] += upstream[r, c, i, j]

    pooled, pullback = jax.vjp(lambda features: run(RoiPool(), features, rois), features)
    np.testing.assert_array_equal(pooled, expected)
    np.testing.assert_allclose(pullback(upstream)[0], gradient, atol=1e-5)


def test_smooth_l1_turns_linear_at_one_over_sigma_squared():
    predicted, targets = np.float32([[1.1, -1, 9], [0.5, 0, 0]]), np.float32([[1, 1, 0], [0, 0, 0]])
    inside, outside = np.float32([[1, 1, 0], [0.5, 1, 1]]), np.float32([[2, 1, 1], [1, 1, 1]])
    expected = (2 * 0.5 * 0.3**2 + (2 - 0.5 / 9) + (0.25 - 0.5 / 9)) / 2
    loss = run(SmoothL1Loss(3.0), predicted, targets, inside, outside)
    assert loss == pytest.approx(expected, rel=1e-5)


def test_the_softmax_loss_averages_over_the_labels_that_count():
    scores = np.log(np.float32([[[[1, 1, 5]], [[3, 4, 1]]]]))
    loss = run(SoftmaxLoss(), scores, np.int32([[[[1, 0, -1]]]]))
    assert loss == pytest.approx(-(math.log(3 / 4) + math.log(1 / 5)) / 2, rel=1e-5)


def test_the_data_layer_gives_a_new_picture_at_each_step_with_a_tight_box():
    step, layer = jax.jit(Shapes.step), Shapes(40, 60, (12, 24), most=1, noise=0.0)
    _, replayed = step(layer)
    batches, fills = [], {}
    for _ in range(12):
        layer, batch = jax.device_get(step(layer))
        batches.append(batch)
        colours = batch.data[0].reshape(3, -1).T
        ys, xs = np.nonzero((colours != np.median(colours, axis=0)).any(1).reshape(40, 60))
        *box, kind = batch.gt_boxes[0]
        assert box == [xs.min(), ys.min(), xs.max(), ys.max()]
        fills[kind] = len(xs) / ((np.ptp(xs) + 1) * (np.ptp(ys) + 1))
    assert fills == pytest.approx({1: 1, 2: math.pi / 4, 3: 0.5}, abs=0.1)
    assert len({batch.data.tobytes() for batch in batches}) == 12
    np.testing.assert_array_equal(replayed.data, batches[0].data)


def test_a_hit_needs_confidence_the_class_the_overlap_and_a_shape_not_yet_hit():
    first, second = GT_BOXES[:2, :4]
    found = Detections(
        boxes=np.stack([first + 5, first, second, second + 40, GT_BOXES[2, :4], second]),
        classes=np.array([2, 2, 3, 1, 1, 1]),
        scores=np.array([0.9, 0.8, 0.7, 0.6, 0.55, 0.4]),
    )
    result = score(found, GT_BOXES)
    assert (result.recall, result.precision) == (1 / 2, 1 / 5)


def test_sizes_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="No anchor of scales"):
        FasterRCNN(dataclasses.replace(TINY, scales=SCALES))
    with pytest.raises(ValueError, match="do not fit a 40x60 picture"):
        Shapes(40, 60, (12, 41))


def drawn(model):
    """Drawn with NumPy, which saves compiling an initialiser for each shape."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: model.init(0).state_dict())
    return model.load_state_dict(
        {name: rng.normal(0.02, 0.1, s.shape).astype(s.dtype) for name, s in shapes.items()}
    )


@pytest.fixture(scope="module")
def tiny():
    return drawn(FasterRCNN(TINY))


def test_one_compiled_step_draws_a_picture_and_trains_all_but_the_frozen_layer(tiny):
    after, losses = next(train(tiny, steps=10))
    assert set(losses) == LOSSES and np.isfinite(list(losses.values())).all()
    old, new = tiny.state_dict(), after.state_dict()
    assert new["input-data.cursor"] == 1
    unchanged = {name for name in old if np.array_equal(old[name], new[name])}
    assert unchanged == {"conv1.weight", "conv1.bias"}


def test_detect_shifts_each_region_by_the_deltas_of_its_class(tiny):
    """With zero weights the biases decide: the regions are anchors, and class 2 moves them."""
    arrays = {name: np.zeros(like.shape, like.dtype) for name, like in tiny.state_dict().items()}
    arrays["rpn_cls_score.bias"][6 + 2] = 5  # the 32x32 anchor
    arrays["cls_score.bias"][:] = np.log([0.1, 0.15, 0.7, 0.05])
    arrays["bbox_pred.bias"][8:12] = [5, 0, 0, math.log(2) / 0.2]
    detect = jax.jit(FasterRCNN.detect)
    found = detect(tiny.load_state_dict(arrays).eval(), jnp.zeros((1, 3, 64, 96)))
    # The first anchor is cut to (0, 0, 23, 23), moves half its width and doubles in height.
    np.testing.assert_allclose(found.boxes[0], [12, 0, 35, 35], atol=1e-4)
    assert found.classes[0] == 2 and found.scores[0] == pytest.approx(0.7)
    assert found.classes[-1] == 0 and found.scores[-1] == 0


def test_the_full_size_net_has_the_originals_blobs():
    def look():
        return ptn.inspect(FasterRCNN(Settings()).init(0), loss=lambda losses: losses, rng=0)

    net = jax.eval_shape(look)
    expected = {
        "data": (1, 3, 500, 1000),
        "conv1": (1, 96, 247, 497),
        "pool1": (1, 96, 123, 248),
        "conv2": (1, 256, 61, 123),
        "conv5": (1, 512, 30, 61),
        "rpn_conv/3x3": (1, 256, 30, 61),
        "rpn_cls_score": (1, 18, 30, 61),
        "rpn_labels": (1, 1, 9 * 30, 61),
        "rpn_bbox_targets": (1, 36, 30, 61),
        "rpn_rois": (2000, 5),
        "rois": (128, 5),
        "bbox_outside_weights": (128, 16),
        "roi_pool5": (128, 512, 6, 6),
        "fc6": (128, 4096),
        "fc7": (128, 1024),
        "cls_score": (128, 4),
    }
    assert {name: net.blobs[name].data.shape for name in expected} == expected
    assert net.params["conv1"][0].data.shape == (96, 3, 7, 7)
    assert set(net.losses) == LOSSES


def test_rpn_data_shows_the_nine_anchors_and_runs_alone():
    settings = dataclasses.replace(TINY, picture=(300, 400), sides=(96, 200), scales=SCALES)
    model = drawn(FasterRCNN(settings))
    net = jax.jit(lambda model: ptn.inspect(model, rng=0, only=["rpn-data", "rpn_labels"]))(model)
    layer = net.layers["rpn-data"]
    assert layer.anchors.tolist() == NINE
    assert all(str(tuple(anchor)) in repr(layer) for anchor in NINE)
    labels = jax.jit(layer.forward)().rpn_labels
    assert (labels >= 0).sum() == settings.anchor_samples
    np.testing.assert_array_equal(labels, net.blobs["rpn_labels"].data)
