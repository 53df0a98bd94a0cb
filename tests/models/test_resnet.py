import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet.models import ResNet
from pytreenet.models.resnet import BasicBlock, Bottleneck
from pytreenet.nn import functional as F

CONFIG = {"architecture": "resnet18", "num_classes": 3, "num_features": 512, "pretrained_cfg": {}}


@pytest.fixture(scope="module")
def model():
    return ResNet(18, num_classes=3).init(0)


@pytest.mark.parametrize(
    ("depth", "parameters"),  # as torchvision's model cards give them
    [(18, 11_689_512), (34, 21_797_672), (50, 25_557_032), (101, 44_549_160), (152, 60_192_808)],
)
def test_each_depth_has_the_published_number_of_parameters(depth, parameters):
    shapes = jax.eval_shape(ResNet(depth).init, 0)
    assert sum(p.size for p in shapes.parameters()) == parameters


def test_convolutions_start_he_normal_by_fan_out_and_blocks_differ(model):
    weight = np.asarray(model.layer2[0].conv1.weight)
    assert weight.shape == (128, 64, 3, 3)
    assert weight.std() == pytest.approx(math.sqrt(2 / (128 * 9)), rel=0.02)
    assert not np.array_equal(model.layer1[0].conv1.weight, model.layer1[1].conv1.weight)


@pytest.mark.parametrize("kind", [BasicBlock, Bottleneck])
def test_a_block_whose_branch_is_silent_passes_its_input_through_a_relu(kind):
    block = kind(8, 8, 1).to_empty(device="cpu").eval()
    x = np.random.default_rng(0).normal(size=(2, 8, 5, 4)).astype("float32")
    np.testing.assert_array_equal(jax.jit(kind.__call__)(block, x), np.maximum(x, 0))


def test_it_trains_from_scratch(model):
    images = np.random.default_rng(0).normal(size=(6, 3, 16, 12)).astype("float32")
    trainer, losses = ptn.Trainer(model, optax.sgd(1e-3), loss=F.cross_entropy), []
    for _ in range(5):
        trainer, loss = trainer.step(images, np.arange(6) % 3)
        losses.append(loss)
    assert losses[-1] < losses[0] / 2
    assert trainer.model.layer4[1].bn2.num_batches_tracked == 5


def test_from_pretrained_gives_the_saved_arrays_in_eval_mode(model, publish):
    state = model.state_dict()
    assert {"layer2.0.downsample.1.running_var", "layer4.1.conv2.weight", "fc.bias"} < set(state)
    assert ptn.tree_equal(ResNet.from_pretrained(publish(CONFIG, state)), model.eval())


@pytest.mark.parametrize(
    "config",
    [
        {"model_args": {"in_chans": 1, "num_classes": 2, "global_pool": "avg"}},
        {"model_args": {"in_chans": 1, "drop_rate": 0.1, "output_stride": 32}, "num_classes": 2},
        {"pretrained_cfg": {"input_size": [1, 8, 8], "num_classes": 2}},
        {"input_size": [1, 8, 8], "num_classes": 2, "mean": [0.5], "crop_pct": 1.0},
    ],
)
def test_the_channels_and_classes_come_from_where_timm_reads_them(publish, monkeypatch, config):
    monkeypatch.setattr(
        "pytreenet.models._pretrained.load_published", lambda _, model, *rest: model
    )
    model = ResNet.from_pretrained(publish({"architecture": "resnet18", **config}, {}))
    assert (model.conv1.in_channels, model.fc.out_features) == (1, 2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CONFIG | {"architecture": "resnet50d"}, 'architecture: "resnet50d"'),
        (CONFIG | {"global_pool": "max"}, 'global_pool: "max"'),
        (CONFIG | {"model_args": {"act_layer": "silu"}}, "model_args"),
        (CONFIG | {"model_args": {"output_stride": 8}}, "model_args.output_stride: 8"),
        (CONFIG | {"model_args": {"norm_layer": "groupnorm"}}, "model_args.norm_layer"),
        ({"model_type": "resnet", "depths": [3, 4, 6, 3]}, "not in timm's format"),
    ],
)
def test_from_pretrained_refuses_another_design(publish, config, message):
    with pytest.raises(NotImplementedError, match=message):
        ResNet.from_pretrained(publish(config))


def test_bad_input_is_refused(model):
    with pytest.raises(ValueError, match=r"one of \(18, 34, 50, 101, 152\), not 20"):
        ResNet(20)
    with pytest.raises(TypeError, match="float images, got uint8"):
        model.eval()(np.zeros((1, 3, 32, 32), np.uint8))
    with pytest.raises(ValueError, match="channels-last"):
        model.eval()(jnp.zeros((1, 32, 32, 3)))
