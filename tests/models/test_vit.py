import math

import jax
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet.models import ViT
from pytreenet.nn import functional as F

SIZES = {
    "image_size": [8, 6],
    "patch_size": [4, 2],
    "num_channels": 2,
    "hidden_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 20,
}
CONFIG = SIZES | {
    "model_type": "vit",
    "architectures": ["ViTForImageClassification"],
    "layer_norm_eps": 0.01,
    "id2label": dict(enumerate("abcde")),
}
IMAGES = np.random.default_rng(0).normal(size=(5, 2, 8, 6)).astype("float32")
call = jax.jit(ViT.__call__)


def published_weights():
    layers = {"vit.embeddings.patch_embeddings.projection": (12, 2, 4, 2)}
    layers |= {"vit.layernorm": (12,), "classifier": (5, 12)}
    for at in ("vit.encoder.layer.0.", "vit.encoder.layer.1."):
        layers |= {f"{at}attention.attention.{n}": (12, 12) for n in ("query", "key", "value")}
        layers |= {at + "layernorm_before": (12,), at + "layernorm_after": (12,)}
        layers |= {at + "attention.output.dense": (12, 12)}
        layers |= {at + "intermediate.dense": (20, 12), at + "output.dense": (12, 20)}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    shapes["vit.embeddings.cls_token"] = 1, 1, 12
    shapes["vit.embeddings.position_embeddings"] = 1, 7, 12
    rng = np.random.default_rng(1)
    return {name: rng.normal(0, 0.5, shape).astype("float32") for name, shape in shapes.items()}


def in_numpy(w, image):
    def linear(name, x):
        return x @ w[name + ".weight"].reshape(-1, x.shape[-1]).T + w[name + ".bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.01)
        return x * w[name + ".weight"] + w[name + ".bias"]

    patches = [image[:, i : i + 4, j : j + 2].ravel() for i in (0, 4) for j in (0, 2, 4)]
    x = linear("vit.embeddings.patch_embeddings.projection", np.array(patches, float))
    x = np.vstack([w["vit.embeddings.cls_token"][0], x])
    x += w["vit.embeddings.position_embeddings"][0]
    for at in ("vit.encoder.layer.0.", "vit.encoder.layer.1."):
        y, heads = norm(at + "layernorm_before", x), []
        qkv = [linear(f"{at}attention.attention.{n}", y) for n in ("query", "key", "value")]
        for q, k, v in zip(*(np.split(a, 3, 1) for a in qkv), strict=True):
            scores = np.exp(q @ k.T / 2)
            heads.append(scores / scores.sum(1, keepdims=True) @ v)
        x = x + linear(at + "attention.output.dense", np.hstack(heads))
        y = linear(at + "intermediate.dense", norm(at + "layernorm_after", x))
        x = x + linear(at + "output.dense", y * (1 + np.vectorize(math.erf)(y / 2**0.5)) / 2)
    return linear("classifier", norm("vit.layernorm", x[0]))


def test_the_default_has_the_parameters_of_vit_base():
    assert sum(p.size for p in jax.eval_shape(ViT().init, 0).parameters()) == 86_567_656


def test_the_names_of_transformers_5_load_as_the_older_ones_do(publish):
    weights = renamed = published_weights()
    for old, new in [
        ("encoder.layer", "layers"),
        *((f"attention.{name}", f"{name[0]}_proj") for name in ("query", "key", "value")),
        ("attention.output.dense", "attention.o_proj"),
        ("intermediate.dense", "mlp.fc1"),
        ("output.dense", "mlp.fc2"),
    ]:
        renamed = {name.replace(old, new): array for name, array in renamed.items()}
    assert "vit.layers.1.attention.k_proj.bias" in renamed
    model = ViT.from_pretrained(publish(CONFIG, renamed, "new"))
    assert ptn.tree_equal(model, ViT.from_pretrained(publish(CONFIG, weights)))


def test_a_published_folder_gives_the_logits_of_numpy_in_a_batch_and_alone(publish):
    weights = published_weights()
    model = ViT.from_pretrained(publish(CONFIG, weights))
    expected = np.array([in_numpy(weights, image) for image in IMAGES])
    assert not model.training
    np.testing.assert_allclose(call(model, IMAGES), expected, atol=2e-5)
    np.testing.assert_allclose(call(model, IMAGES[3]), expected[3], atol=2e-5)


@pytest.mark.long
def test_it_trains_from_scratch_with_dropout():
    rates = {"hidden_dropout_prob": 0.05, "attention_probs_dropout_prob": 0.05}
    model = ViT(**SIZES, **rates, num_classes=5).init(0)
    first, second = (np.asarray(block.attn.query.weight) for block in model.blocks)
    assert not np.array_equal(first, second) and 0.03 < abs(first).max() <= 0.04
    trainer = ptn.Trainer(model, optax.adam(1e-2), loss=F.cross_entropy)
    for _ in range(80):
        trainer, _ = trainer.step(IMAGES, np.arange(5))
    assert call(trainer.model.eval(), IMAGES).argmax(1).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "change",
    [{"hidden_act": "relu"}, {"model_type": "deit"}, {"architectures": ["ViTModel"]}],
    ids=str,
)
def test_from_pretrained_refuses_another_design(publish, change):
    with pytest.raises(NotImplementedError, match=f"its config has {next(iter(change))}: "):
        ViT.from_pretrained(publish(CONFIG | change))


def test_bad_input_is_refused(scrambled):
    with pytest.raises(ValueError, match="must be a multiple of patch_size"):
        ViT(30, 16)
    with pytest.raises(ValueError, match="hidden_size, 10, must be a multiple of num_attention"):
        ViT(hidden_size=10)
    model = scrambled(ViT(**SIZES))
    with pytest.raises(ValueError, match=r"channels, 8, 6\), got \(1, 2, 12, 4\)"):
        model(np.zeros((1, 2, 12, 4), "float32"))  # as many patches, in another grid
    with pytest.raises(TypeError, match="float images"):
        model(np.zeros((1, 2, 8, 6), np.uint8))
