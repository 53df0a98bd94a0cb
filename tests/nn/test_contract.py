"""What every layer promises, whatever it computes."""

import copy
import functools
import inspect
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import pytreenet as ptn
from pytreenet import nn

VECTORS, STATE, SEQUENCE, MEMORY = (3, 4), (3, 2), (3, 2, 4), (5, 2, 4)
IMAGE = {1: (2, 4, 5), 2: (2, 4, 5, 3), 3: (2, 4, 3, 2, 3)}
LABELS = np.array([[0, 3, 1], [2, 2, 0]])  # one row for each of the two sets of inputs
SIGNS = np.array([[1, -1, 1], [-1, -1, 1]])
BAGS = np.array([[[0, 3], [1, 1], [2, 0]], [[2, 1], [0, 0], [3, 1]]])
LABEL_LISTS = np.array([[[0, 3, -1, 0], [2, -1, 1, 1], [1, 2, 3, -1]]] * 2)
SHARES = np.linspace(0.1, 0.9, 24, dtype=np.float32).reshape(2, *VECTORS)
TRANSCRIPTS, LENGTHS = np.array([[[1, 3], [2, 2]]] * 2), np.array([[2, 1], [1, 2]])
FRAMES = np.array([[3, 2], [2, 3]])


def case(cls, *args, inputs=(VECTORS,), **options):
    """How to construct a layer, and its inputs: shapes of random floats, or two sets of values."""
    return cls.__name__, (functools.partial(cls, *args, **options), inputs)


def each_rank(name, *args, **options):
    return [case(getattr(nn, f"{name}{n}d"), *args, inputs=[IMAGE[n]], **options) for n in IMAGE]


def unpool_case(rank):
    shape = (2, 4, *[2] * rank)
    indices = np.broadcast_to(np.arange(2**rank).reshape(shape[2:]) * 2, (2, *shape))
    return case(getattr(nn, f"MaxUnpool{rank}d"), 2, inputs=[shape, indices])


PADS = "Zero", "Reflection", "Replication", "Circular"
ACTIVATIONS = """CELU ELU GELU GLU Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish ReLU
    ReLU6 SELU SiLU Sigmoid Softplus Softsign Tanh Hardshrink Softshrink Tanhshrink RReLU"""
REGRESSIONS = nn.BCEWithLogitsLoss, nn.HuberLoss, nn.L1Loss, nn.MSELoss, nn.SmoothL1Loss
REGRESSIONS += nn.MultiLabelSoftMarginLoss, nn.PoissonNLLLoss, nn.SoftMarginLoss
CLASSIFIERS = nn.CrossEntropyLoss, nn.MultiMarginLoss, nn.NLLLoss, nn.NLLLoss2d
TRIPLETS = nn.TripletMarginLoss, nn.TripletMarginWithDistanceLoss
BLOCK = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Dropout(0.2))
CASES = dict(
    [
        case(nn.Identity),
        case(nn.Ensemble, BLOCK, 3),
        case(nn.Scan, nn.Remat(BLOCK), 3),
        case(nn.Linear, 4, 2),
        case(nn.LazyLinear, 2),
        case(nn.Dense, 2, "gelu"),
        case(nn.Sequential, nn.Dense(5), nn.BatchNorm1d(5), nn.functional.silu, nn.Dropout(0.2)),
        *each_rank("Conv", 4, 2, 2, padding=1, padding_mode="reflect"),
        *each_rank("LazyConv", 2, 2),
        *each_rank("ConvTranspose", 4, 2, 2, stride=2),
        *each_rank("MaxPool", 2),
        *each_rank("AvgPool", 2, ceil_mode=True),
        *each_rank("AdaptiveAvgPool", 2),
        *each_rank("AdaptiveMaxPool", 2),
        *each_rank("BatchNorm", 4, momentum=None),
        *each_rank("InstanceNorm", 4, affine=True, track_running_stats=True),
        *each_rank("Dropout", 0.2),
        case(nn.Dropout, 0.2),
        *each_rank("ConstantPad", 1, 0.5),
        *(each for kind in PADS for each in each_rank(f"{kind}Pad", 1)),
        *each_rank("LazyConvTranspose", 2, 2, stride=2),
        *each_rank("LPPool", 2, 2),
        *(unpool_case(rank) for rank in IMAGE),
        case(nn.FractionalMaxPool2d, 2, 2, inputs=[IMAGE[2]]),
        case(nn.FractionalMaxPool3d, 2, (2, 1, 2), inputs=[IMAGE[3]]),
        case(nn.Unfold, 2, inputs=[IMAGE[2]]),
        case(nn.Fold, (2, 6), 2, inputs=[IMAGE[1]]),
        case(nn.PixelShuffle, 2, inputs=[IMAGE[2]]),
        case(nn.PixelUnshuffle, 2, inputs=[(2, 3, 4, 2)]),
        case(nn.ChannelShuffle, 2, inputs=[IMAGE[2]]),
        case(nn.UpsamplingNearest2d, 4, inputs=[IMAGE[2]]),
        case(nn.UpsamplingBilinear2d, 4, inputs=[IMAGE[2]]),
        case(nn.RotaryEmbedding, 4, inputs=[(2, 3, 5, 4)]),
        case(nn.KVCache, 8, inputs=[(2, 4, 5, 3), (2, 2, 5, 3), (2, 2, 5, 3)]),
        case(nn.LayerNorm, 4),
        case(nn.RMSNorm, 4),
        case(nn.GroupNorm, 2, 4, inputs=[IMAGE[1]]),
        case(nn.LocalResponseNorm, 3, inputs=[IMAGE[1]]),
        case(nn.Upsample, (7, 4), mode="bilinear", inputs=[IMAGE[2]]),
        case(nn.Flatten, inputs=[IMAGE[2]]),
        case(nn.Unflatten, 1, (2, 2)),
        *(case(getattr(nn, name)) for name in ACTIVATIONS.split()),
        case(nn.PReLU, 4),
        case(nn.Softmax, 1),
        case(nn.LogSoftmax, 1),
        case(nn.Embedding, 4, 2, inputs=[LABELS]),
        *(case(cls, 4, 2, inputs=[VECTORS, STATE]) for cls in (nn.RNNCell, nn.GRUCell)),
        case(nn.LSTMCell, 4, 2, inputs=[VECTORS, [STATE, STATE]]),
        *(case(cls, 4, 2, 2, dropout=0.2, inputs=[SEQUENCE]) for cls in (nn.RNN, nn.GRU, nn.LSTM)),
        case(nn.MultiheadAttention, 4, 2, 0.2, inputs=[SEQUENCE, MEMORY, MEMORY]),
        case(nn.TransformerEncoderLayer, 4, 2, 6, inputs=[SEQUENCE]),
        case(nn.TransformerDecoderLayer, 4, 2, 6, inputs=[SEQUENCE, MEMORY]),
        case(nn.TransformerEncoder, nn.TransformerEncoderLayer(4, 2, 6, 0), 1, inputs=[SEQUENCE]),
        case(
            nn.TransformerDecoder,
            nn.TransformerDecoderLayer(4, 2, 6, 0),
            1,
            inputs=[SEQUENCE, MEMORY],
        ),
        case(nn.Transformer, 4, 2, 1, 1, 6, 0, inputs=[MEMORY, SEQUENCE]),
        *(case(cls, inputs=[VECTORS, LABELS]) for cls in CLASSIFIERS),
        *(case(cls, inputs=[VECTORS, VECTORS]) for cls in REGRESSIONS),
        *(case(cls, inputs=[VECTORS] * 3) for cls in (*TRIPLETS, nn.MarginRankingLoss)),
        *(case(cls, inputs=[SHARES, SHARES[::-1]]) for cls in (nn.BCELoss, nn.KLDivLoss)),
        case(nn.GaussianNLLLoss, inputs=[VECTORS, VECTORS, SHARES]),
        case(nn.MultiLabelMarginLoss, inputs=[VECTORS, LABEL_LISTS]),
        case(nn.HingeEmbeddingLoss, inputs=[(3,), SIGNS]),
        case(nn.CosineEmbeddingLoss, inputs=[VECTORS, VECTORS, SIGNS]),
        case(nn.CTCLoss, inputs=[SEQUENCE, TRANSCRIPTS, FRAMES, LENGTHS]),
        case(
            nn.LinearCrossEntropyLoss,
            4,
            5,
            bias=True,
            options=nn.LinearCrossEntropyOptions(batch_chunk_size=2),
            inputs=[VECTORS, LABELS],
        ),
        case(nn.AdaptiveLogSoftmaxWithLoss, 4, 5, [2], 2.0, inputs=[VECTORS, LABELS]),
        *(case(cls, inputs=[VECTORS] * 2) for cls in (nn.CosineSimilarity, nn.PairwiseDistance)),
        case(nn.Bilinear, 4, 2, 5, inputs=[VECTORS, STATE]),
        case(nn.EmbeddingBag, 4, 2, scale_grad_by_freq=True, padding_idx=0, inputs=[BAGS]),
        case(nn.Threshold, 0.1, 2.0),
        case(nn.Softmin, 1),
        case(nn.Softmax2d, inputs=[IMAGE[2]]),
        case(nn.AlphaDropout, 0.2),
        case(nn.FeatureAlphaDropout, 0.2, inputs=[IMAGE[1]]),
        *each_rank("LazyBatchNorm"),
        *each_rank("LazyInstanceNorm"),
        case(nn.SyncBatchNorm, 4, inputs=[IMAGE[2]]),
    ]
)
HAVE_NO_FORWARD = {"Module", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList"}

# These differ from their family's 2d layer only in a class attribute.
OTHER_RANKS = re.compile(r"(.*Pad|Lazy.*(Norm|Transpose)|LPPool|MaxUnpool|Fractional.*)[13]d")


def each_of(names):
    marks = pytest.mark.long, pytest.mark.exhaustive
    cases = [pytest.param(name, marks=marks * bool(OTHER_RANKS.fullmatch(name))) for name in names]
    return pytest.mark.parametrize("name", cases)


every_layer = each_of(CASES)


@functools.cache
def prepared(name):
    """The built layer with random arrays, and two sets of inputs stacked along a first axis."""
    (make, given), generator = CASES[name], np.random.default_rng(0)

    def draw(x):
        if isinstance(x, list):
            return tuple(map(draw, x))
        return x if isinstance(x, np.ndarray) else generator.standard_normal((2, *x), np.float32)

    inputs = draw([*given])
    shapes = jax.eval_shape(lambda: make().init(0, *first(inputs)))
    layer = jax.tree.map(lambda s: generator.uniform(0.1, 1, s.shape).astype(s.dtype), shapes)
    return jax.device_put(layer), inputs


def first(tree):
    return jax.tree.map(lambda x: x[0], tree)


def types(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(x.shape, x.dtype, x.weak_type) for x in leaves]


def train(layer, batch):
    """A scan body: the next layer, its output, and the gradient of a loss."""

    def loss(layer):
        layer, output = layer.step(*batch[0], rng=batch[1])
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(output)), (layer, output)

    gradient, (layer, output) = jax.grad(loss, has_aux=True)(layer)
    return layer, (output, gradient)


def test_every_exported_layer_has_a_case():
    classes = {name for name in nn.__all__ if inspect.isclass(getattr(nn, name))}
    assert {name for name in classes if issubclass(getattr(nn, name), nn.Module)} == {
        *CASES,
        *HAVE_NO_FORWARD,
    }


@every_layer
@pytest.mark.sampled
def test_jit_grad_scan_and_vmap_agree_and_copies_share_one_trace(name):
    (layer, inputs), traces = prepared(name), []

    # These programs run for microseconds, so optimising them would only cost time.
    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def run(layer, inputs, seeds):
        traces.append(None)
        after, (scanned, gradients) = jax.lax.scan(train, layer, (inputs, seeds))
        mapped = jax.vmap(lambda x, seed: layer.step(*x, rng=seed)[1])(inputs, seeds)
        return after, scanned, mapped, gradients, layer.eval()(*first(inputs))

    results = after, scanned, mapped, gradients, _ = run(layer, inputs, np.arange(2))
    assert types(after) == types(layer)
    assert all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(results))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), scanned, mapped)
    assert all(np.asarray(gradient).any() for gradient in gradients.parameters())
    assert not any(np.asarray(gradient).any() for gradient in gradients.buffers())
    assert all(map(np.array_equal, after.parameters(), layer.parameters()))

    run(after, inputs, np.arange(2))
    for twin in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer), layer.eval().train()):
        assert ptn.tree_equal(run(twin, inputs, np.arange(2)), results)
    assert len(traces) == 1


@every_layer
def test_construction_allocates_nothing_and_an_unbuilt_layer_copies(name):
    (make, _), (built, inputs) = CASES[name], prepared(name)
    layer = make()
    assert not jax.tree.leaves(layer)
    twins = make(), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    assert {jax.tree.structure(twin) for twin in twins} == {jax.tree.structure(layer)}
    assert types(jax.eval_shape(lambda: twins[-1].init(1, *first(inputs)))) == types(built)
    assert repr(layer).startswith(name) and repr(built).startswith(name)


@every_layer
def test_evaluation_mode_needs_no_key_and_is_a_scan_carry_too(name):
    layer, inputs = prepared(name)
    run = functools.partial(jax.lax.scan, train, xs=(inputs, None))
    assert types(jax.eval_shape(run, layer.eval())[0]) == types(layer.eval())


@every_layer
def test_half_precision_keeps_the_types_of_the_layers_arrays(name):
    layer, inputs = prepared(name)
    halves = jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.dtype.kind == "f" else x, inputs)
    cast = jax.eval_shape(lambda: layer.bfloat16())
    for model, given in [(layer.autocast(jnp.bfloat16), inputs), (cast, halves)]:
        after, (output, gradient) = jax.eval_shape(train, model, (first(given), 0))
        assert types(after) == types(gradient) == types(model)
    wanted = jnp.float32 if "Loss" in name else jnp.bfloat16
    assert all(y.dtype == wanted for y in jax.tree.leaves(output))


@pytest.mark.parametrize("name", ["Linear", "Dense", "Conv1d", "LazyConv2d", "ConvTranspose3d"])
def test_autocast_computes_products_in_its_type(name):
    layer, inputs = prepared(name)
    assert (
        jax.eval_shape(lambda: layer.autocast(jnp.bfloat16)(*first(inputs))).dtype == jnp.bfloat16
    )


@each_of(name for name in CASES if [*CASES[name][0]().parameters()])
def test_a_stack_of_layers_runs_under_vmap_and_is_an_error_without(name):
    layer, inputs = prepared(name)
    stack = jax.tree.map(lambda x: np.stack([x] * 4), layer)  # 4 would broadcast with the inputs

    def call(layer):
        return layer.step(*first(inputs), rng=0)[1]

    assert all(len(y) == 4 for y in jax.tree.leaves(jax.eval_shape(jax.vmap(call), stack)))
    with pytest.raises(ValueError, match="vmap"):
        jax.eval_shape(call, stack)


@every_layer
@pytest.mark.parametrize("weights", [None, "data", "model"])
def test_a_layer_types_its_work_under_explicit_axes_and_keeps_the_batch_split(name, weights):
    """Explicit axes are checked in tracing, so one device is enough to find a missing rule."""
    layer, inputs = prepared(name)
    batch = 1 if any(CASES[name][1][0] is shape for shape in (SEQUENCE, MEMORY)) else 0

    def split_by_example(x):
        is_time_first = x.shape in (SEQUENCE, MEMORY)
        return jax.device_put(x, PartitionSpec(*[None] * is_time_first, "data"))

    with jax.set_mesh(mesh := jax.make_mesh((1, 1), ("data", "model"))):
        given = jax.tree.map(split_by_example, first(inputs))
        layer = ptn.shard(layer, mesh, {"*": weights} if weights and jax.tree.leaves(layer) else {})
        after, (y, gradient) = jax.eval_shape(train, layer, (given, 0))
    y = jax.tree.leaves(y)[0]
    assert not y.ndim or y.sharding.spec[batch + (name == "Ensemble")] == "data"
    for tree in (after, gradient):
        assert [*map(jax.typeof, jax.tree.leaves(tree))] == [
            *map(jax.typeof, jax.tree.leaves(layer))
        ]


@pytest.mark.parametrize(
    "layer", [nn.Softmax(-1), nn.LogSoftmax(-1), nn.LayerNorm(4), nn.RMSNorm(4), nn.GroupNorm(2, 4)]
)
def test_softmax_and_norms_give_float32_under_autocast(layer):
    model = nn.Sequential(nn.Linear(3, 4), layer).init(0).autocast(jnp.bfloat16)
    assert model(jnp.ones((2, 3))).dtype == jnp.float32
