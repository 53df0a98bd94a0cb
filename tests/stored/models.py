"""The models and trainers of the stored files, which both the release and today's code build.

The pickles name the classes and functions of this module, so these keep their names. Any change to
a model here needs new files from `write.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

# Eighths are exact in binary, so the data has the same checksum on every machine.
X = ((np.arange(30).reshape(10, 3) * 7 % 17 - 8) / 8).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int32)


class Net(ptn.Module):
    """One of each thing that has a stored form of its own."""

    def __init__(self):
        self.stem = nn.Sequential(nn.Dense(4, "tanh"), nn.BatchNorm1d(4), nn.Dropout(0.25))
        self.blocks = nn.Scan(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), 2)
        self.pair = (nn.Linear(4, 4), nn.Linear(4, 4))
        self.frozen = nn.Remat(nn.Linear(4, 4))
        self.head = nn.Dense(2)
        self.scales = (0.5, 2.0)

    def forward(self, x):
        x = self.blocks(self.stem(x))
        for layer, scale in zip(self.pair, self.scales, strict=True):
            x = scale * jnp.tanh(layer(x))
        return self.head(self.frozen(x))


def net():
    return Net().tie("pair.1.weight", "pair.0.weight").requires_grad_(False, at="frozen")


def ensemble():
    member = nn.Sequential(nn.Dense(4, "tanh"), nn.BatchNorm1d(4), nn.Dropout(0.25), nn.Dense(2))
    return nn.Ensemble(member, 3)


def scan():
    return nn.Scan(nn.Dense(3, "tanh"), 2)


def double_output(module, args, output):
    return 2 * output


def hooked():
    return nn.Linear(3, 2).register_forward_hook(double_output).autocast(jnp.float32)


MODELS = {"net": net, "ensemble": ensemble, "scan": scan, "hooked": hooked}


def layers():
    """A layer of each family, because an undrawn layer's pickle names its initialisers."""
    return nn.ModuleDict(
        {
            "conv": nn.Conv2d(1, 2, 2),
            "transposed": nn.ConvTranspose1d(1, 2, 2),
            "pool": nn.MaxPool2d(2),
            "average": nn.AdaptiveAvgPool1d(2),
            "upsample": nn.Upsample(scale_factor=2),
            "flatten": nn.Flatten(),
            "embedding": nn.Embedding(3, 2, padding_idx=1),
            "group_norm": nn.GroupNorm(1, 2),
            "rms_norm": nn.RMSNorm(2),
            "instance_norm": nn.InstanceNorm1d(2, affine=True),
            "prelu": nn.PReLU(2),
            "lstm": nn.LSTM(2, 1),
            "gru_cell": nn.GRUCell(2, 1),
            "attention": nn.MultiheadAttention(2, 1, add_bias_kv=True),
            "encoder": nn.TransformerEncoderLayer(2, 1, 3),
            "loss": nn.CrossEntropyLoss(),
        }
    )


# optax's own rules are closures, which pickle refuses. This one is SGD with momentum.


def momentum_init(parameters):
    return jax.tree.map(jnp.zeros_like, parameters)


def momentum_update(grads, velocity, parameters=None):
    velocity = jax.tree.map(lambda v, g: 0.5 * v + g, velocity, grads)
    return jax.tree.map(lambda v: -0.1 * v, velocity), velocity


def picklable_trainer(model_name):
    rule = optax.GradientTransformation(momentum_init, momentum_update)
    return ptn.Trainer(MODELS[model_name]().init(0, X), rule, loss=F.cross_entropy, rng=1)


def trainer(model_name):
    # Adam would turn the rounding noise in a gradient of zero into a full step.
    rule = optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.5)
    return ptn.Trainer(MODELS[model_name]().init(0, X), rule, loss=F.cross_entropy, rng=1)


def inspection(model_name):
    return ptn.inspect(MODELS[model_name]().init(0, X), X, rng=2, loss=sum_of_squares)


def sum_of_squares(output):
    return (output**2).sum()


# For each stored run: its model, and whether its data comes from a loader. An epoch has three
# batches, and each run was stopped after the first batch of its second epoch.
RUNS = {
    "net-run.safetensors": ("net", False),
    "ensemble-run.safetensors": ("ensemble", False),
    "scan-run.orbax": ("scan", False),
    "loader-run.safetensors": ("scan", True),
}
STEPS_DONE = 4


def fit(trainer, from_loader=False, epochs=3, checkpoint=None):
    options = {"epochs": epochs, "validation": (X, Y), "metrics": "accuracy"}
    if from_loader:
        batches = [(X[start : start + 4], Y[start : start + 4]) for start in (0, 4, 6)]
        return trainer.fit(batches, checkpoint=checkpoint, **options)
    return trainer.fit((X, Y), batch_size=4, checkpoint=checkpoint, **options)


# What is compared: plain lists and dicts, as JSON holds them.


def arrays_of(model):
    return {name: np.asarray(array).tolist() for name, array in model.state_dict().items()}


def values_of_model(model):
    return {"arrays": arrays_of(model), "output": model.step(X, rng=2)[1].tolist()}


def values_of_history(history):
    values = {**history, "step_losses": history.step_losses}
    return {name: np.asarray(each).tolist() for name, each in values.items()}


def values_of_run(trainer, history):
    return {"arrays": arrays_of(trainer.model), "history": values_of_history(history)}


def values_of_inspection(net):
    blob = net.blobs[-1]
    return {
        "blob_sums": {name: float(abs(each.data).sum()) for name, each in net.blobs.items()},
        "last_diff": blob.diff.tolist(),
        "loss": float(net.loss),
    }
