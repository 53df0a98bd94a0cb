import base64
import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import treescope
from jax.sharding import NamedSharding, PartitionSpec

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F


def page(model):
    return model._repr_mimebundle_()["text/html"]


def unpacked(model):
    """The HTML that the browser gets once it has inflated the page."""
    packed = max(re.findall(r"[A-Za-z0-9+/=]{200,}", page(model)), key=len)
    return zlib.decompress(base64.b64decode(packed)).decode()


def lines(model):
    """The tree's words, with every fold open."""
    html = re.sub(r"<(style|script|template).*?</\1>", "", unpacked(model), flags=re.S)
    return re.sub(r"<[^>]*>", "", html)


def pictures(model):
    found = re.findall(r'"arrayBase64": "([^"]*)"', unpacked(model))
    return [np.frombuffer(base64.b64decode(each), np.float32) for each in found]


class Net(ptn.Module):
    def __init__(self):
        self.embed, self.bn = nn.Embedding(500, 3), nn.BatchNorm1d(3)
        self.head = nn.Remat(nn.Linear(3, 500))
        self.pair = jnp.arange(7.0), "word"
        self.tie("head.weight", "embed.weight")


@pytest.fixture(scope="module")
def net():
    return Net().init(0).requires_grad_(False, at="bn")


def test_the_tree_has_shapes_counts_and_marks(net):
    text = lines(net.eval())
    for part in [
        "Net  # 2,013 parameters, 6 frozen, eval mode",
        "# 6 parameters, frozen",
        "weight: float32[500, 3]",
        "running_mean: float32[3](0, 0, 0)  # buffer",
        "# 500 parameters, weight is tied to embed.weight, remat",
        "weight: tied to embed.weight",
        "1: &#x27;word&#x27;",
    ]:
        assert part in text


def test_the_tree_marks_a_part_in_another_mode_than_its_parent(net):
    text = lines(net.eval().replace(bn=net.bn))
    assert "# 6 parameters, frozen, training mode" in text
    assert text.count(" mode") == 2


def test_a_small_array_is_pictured_whole_and_a_large_one_by_its_corner():
    layer = nn.Linear(5, 3, bias=False).init(0)
    np.testing.assert_array_equal(pictures(layer)[0], layer.weight.ravel())
    large = nn.Linear(900, 700, bias=False).init(0)
    rows, columns = map(int, re.search(r"the corner \[:(\d+), :(\d+)\]", lines(large)).groups())
    np.testing.assert_array_equal(pictures(large)[0], large.weight[:rows, :columns].ravel())
    assert len(page(large)) < 40_000


def test_a_display_stays_small_however_many_layers_there_are():
    one = nn.Linear(40, 40).init(0)
    noise = np.random.default_rng(0)
    block = nn.Sequential(*[one, nn.ReLU()] * 20)
    square = jax.tree.map(lambda x: noise.normal(size=x.shape), nn.Sequential(*[block] * 30))
    long = nn.Sequential(*[one, nn.ReLU()] * 1000)
    for model in square, long:
        assert sum(map(len, model._repr_mimebundle_().values())) < 120_000
    assert "1,640,000 parameters" in lines(long) and "(1,964 more)" in lines(long)
    assert "1999: " in lines(long) and "display it alone" in lines(square)
    assert len(repr(long).splitlines()) == 2002


def test_a_model_shows_before_init():
    assert "2,013 parameters, uninitialised" in lines(Net())
    assert "Sequential  # lazy" in lines(nn.Sequential(nn.Dense(3), nn.Scan(nn.Dense(3), 2)))


@pytest.mark.parametrize(
    "leaf, words",
    [
        (lambda x: None, "weight: None"),
        (lambda x: "adam", "weight: &#x27;adam&#x27;"),
        (lambda x: 0, "weight: 0"),
        (lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), "2,013 parameters"),
        (lambda x: jnp.stack([x, x]), "a stack of 2"),
        (lambda x: x * jnp.nan, "float32[500, 3]"),
        (lambda x: x * 1j, "magnitudes"),
        (lambda x: x > 0, "bool[500, 3]"),
        (lambda x: x.astype(jnp.bfloat16), "the corner"),
        (lambda x: (copy := x + 1).delete() or copy, "deleted"),
    ],
)
def test_anything_may_be_in_the_leaves(net, leaf, words):
    assert words in lines(jax.tree.map(leaf, net))


def test_a_traced_model_and_a_draft_show(net):
    seen = []
    jax.eval_shape(lambda model: seen.extend([lines(model), lines(net)]), net)
    assert "float32[500, 3]  # traced" in seen[0] and seen[1] == lines(net)
    _ = net.apply(lambda draft: seen.append(lines(draft)))
    assert seen[-1] == lines(net)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_array_is_marked_and_pictured_from_its_first_shard(kind):
    mesh = jax.make_mesh((4,), ("model",), (kind,))
    layer = nn.Linear(3, 8, bias=False).init(0)
    with jax.set_mesh(mesh):
        sharded = layer.to(NamedSharding(mesh, PartitionSpec("model")))
        assert "sharded (&#x27;model&#x27;" in lines(sharded)
        picture = pictures(sharded)[0]
    np.testing.assert_array_equal(picture, layer.weight[:2].ravel())


def test_a_trainer_shows_its_model_and_its_optimizers_state(net):
    text = lines(ptn.Trainer(net, optax.adam(1e-3), loss=F.mse_loss))
    assert "model: Net  # 2,013 parameters" in text and "optimizer: Optimizer(3 arrays)" in text
    assert "state[0].mu[&#x27;head.bias&#x27;]: float32[500]  # buffer" in text
    assert "_Held" not in text


def test_names_and_reprs_are_escaped():
    class Odd(ptn.Module):
        def __init__(self):
            self.note = "<img src=x>"
            self.parts = {'"><img src=x>': nn.Linear(3, 3)}

    class Own(ptn.Module):
        def __repr__(self):
            return "<img src=x>(<img src=x>)"

    model = nn.Sequential(Odd(), Own()).init(0)
    outside_attributes = re.sub(r'="[^"]*"', "", unpacked(model))
    assert "<img" not in page(model) and "<img" not in outside_attributes
    assert lines(model).count("&lt;img src=x&gt;") == 4


@pytest.mark.filterwarnings("ignore:The chararray class")  # from treescope's own set-up
def test_treescope_draws_a_model_once_within_other_values(net):
    assert "2,013 parameters" in treescope.render_to_text({"model": net})
    assert "<iframe" not in treescope.render_to_html([net], compressed=False)


def test_the_text_of_a_model_uses_a_childs_own_repr():
    class Broken(ptn.Module):
        def __repr__(self):
            raise ValueError

    class Agent(ptn.Module):
        def __init__(self, actor):
            self.opts = [ptn.Optimizer(actor, optax.adam(1e-3))]
            self.other = Broken()

    assert repr(Agent(nn.Linear(2, 3).init(0))) == (
        "Agent(\n  (opts): ModuleList(\n    (0): Optimizer(2 arrays)\n  )\n  (other): Broken()\n)"
    )
