"""Two real processes on loopback, each with one device. This file is their script."""

import json
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

pytestmark = pytest.mark.long

X = np.random.default_rng(0).standard_normal((24, 6), np.float32)
Y = np.arange(24) % 3


def net():
    return nn.Sequential(
        nn.Linear(6, 8, False), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3)
    )


def make(model, **options):
    return ptn.Trainer(model, optax.adam(0.05), loss=F.cross_entropy, **options)


def fit(trainer, epochs, **options):
    return trainer.fit((X, Y), epochs=epochs, batch_size=8, validation=(X, Y), **options)


def work(address, rank, folder):
    jax.distributed.initialize(
        address,
        2,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    mesh, rules, path = jax.make_mesh((2,), ("data",)), {"*": "data"}, f"{folder}/run.orbax"
    first = make(ptn.shard(net(), mesh, rules).init(0), mesh=mesh)
    assert not first.model[0].weight.is_fully_addressable
    _ = fit(first, 1, checkpoint=path)

    other = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 1)), ("model", "data"))
    second = make(net().init(1), mesh=other, sharding={"*": "model"})
    trainer, history = fit(second, 2, checkpoint=path)
    with pytest.raises(ValueError, match=r"\.orbax"):
        ptn.save(f"{folder}/model.safetensors", trainer)

    # Each process loads only its own half of the batch.
    rows, half = jax.NamedSharding(mesh, jax.P("data")), slice(4 * rank, 4 * rank + 4)
    batch = [jax.make_array_from_process_local_data(rows, array[half]) for array in (X, Y)]
    loss = float(first.step(*batch)[1])
    with pytest.raises(AssertionError, match="not the same on each process"):
        _ = first.step(X[half], Y[half])
    print(json.dumps([history.step_losses, history["val_loss"], loss, trainer.predict(X).tolist()]))


def test_two_processes_follow_one_device_and_resume_on_another_mesh(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = [[sys.executable, __file__, address, str(rank), tmp_path] for rank in range(2)]
    with (tmp_path / "errors").open("w") as errors:
        workers = [subprocess.Popen(c, stdout=subprocess.PIPE, stderr=errors) for c in commands]
        try:
            start = make(net().init(0))
            trainer, history = fit(start, 2)
            outputs = [worker.communicate(timeout=400)[0] for worker in workers]
        finally:
            for worker in workers:
                worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], (tmp_path / "errors").read_text()
    wanted = (
        history.step_losses,
        history["val_loss"],
        start.step(X[:8], Y[:8])[1],
        trainer.predict(X),
    )
    for output in outputs:
        for got, expected in zip(json.loads(output.splitlines()[-1]), wanted, strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-4)
    saved = ptn.load(tmp_path / "run.orbax", net())
    np.testing.assert_allclose(saved[0].weight, trainer.model[0].weight, atol=1e-4)


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]), sys.argv[3])
