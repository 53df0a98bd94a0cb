"""PyTorch's own objects as input: tensors, a DataLoader and a state dict."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.torch
import torch

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F


def test_a_dataloader_and_tensors_train_as_arrays_do():
    xs, ys = torch.linspace(-1, 1, 30).reshape(10, 3), torch.arange(10) % 2
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(xs, ys), batch_size=4)
    trainer = ptn.Trainer(nn.Linear(3, 2).init(0), optax.sgd(0.1), loss=F.cross_entropy)
    options = {"epochs": 2, "batch_size": 4, "shuffle": False}
    expected, _ = trainer.fit((xs.numpy(), ys.numpy()), **options)
    assert ptn.tree_equal(trainer.fit(loader, epochs=2)[0], expected)
    assert ptn.tree_equal(trainer.fit((xs, ys), **options)[0], expected)
    assert trainer.predict(loader).shape == (10, 2) and trainer.step(xs, ys)[0].steps == 1
    with pytest.raises(TypeError, match="DataLoader"):
        _ = trainer.fit(loader.dataset)


def test_bfloat16_tensors_and_dtypes_cross_exactly():
    theirs = torch.nn.Linear(3, 2).bfloat16()
    ours = nn.Linear(3, 2).to(torch.bfloat16).load_state_dict(dict(theirs.named_parameters()))
    assert ours.weight.dtype == jnp.bfloat16
    np.testing.assert_array_equal(ours.weight.astype(float), theirs.weight.detach().float())


def test_a_torch_module_is_refused_as_a_field():
    with pytest.raises(TypeError, match=r"Sequential\.0 holds a PyTorch Linear"):
        nn.Sequential(torch.nn.Linear(1, 1))


def test_hooks_change_gradients_as_pytorchs_do():
    def pre(module, grad_output):
        return (grad_output[0] * 3,)

    def post(module, grad_input, grad_output):
        return (grad_input[0] + grad_output[0].sum(),)

    def shift(module, args, output):
        return output * args[0].sum()

    theirs = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 4))
    ours = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4)).load_state_dict(theirs.state_dict())
    for method, hook in [
        ("register_full_backward_pre_hook", pre),
        ("register_full_backward_hook", post),
        ("register_forward_hook", shift),
    ]:
        getattr(theirs[1], method)(hook)
        ours = getattr(ours, method)(hook, at="1")
    (theirs(torch.ones(5, 2)) ** 2).sum().backward()
    grads = jax.grad(lambda model: (model(jnp.ones((5, 2))) ** 2).sum())(ours).state_dict()
    for name, parameter in theirs.named_parameters():
        np.testing.assert_allclose(grads[name], parameter.grad, rtol=1e-4, atol=1e-5)


def test_files_cross_between_the_libraries_both_ways(tmp_path):
    def make(lib):
        return lib.Sequential(
            lib.Conv2d(2, 3, (2, 3)), lib.BatchNorm2d(3), lib.Flatten(), lib.Linear(12, 2)
        )

    x, path = torch.linspace(-1, 1, 96).reshape(4, 2, 3, 4), tmp_path / "model.safetensors"
    ours, _ = make(nn).init(0).step(x.numpy())
    ptn.save(path, ours)
    theirs = make(torch.nn)
    theirs.load_state_dict(safetensors.torch.load_file(path))
    np.testing.assert_allclose(ours.eval()(x.numpy()), theirs.eval()(x).detach(), atol=1e-5)
    theirs.train()(2 * x)
    safetensors.torch.save_model(theirs, path)
    ours = ptn.load(path, make(nn)).eval()
    np.testing.assert_allclose(ours(x.numpy()), theirs.eval()(x).detach(), atol=1e-5)
    assert ours[1].num_batches_tracked == 2
    torch.save(theirs.state_dict(), path)
    with pytest.raises(ptn.CheckpointError, match="pickle"):
        _ = ptn.load(path, make(nn))


def test_a_shuffling_dataloader_resumes_to_the_same_bits(tmp_path):
    def fit(**options):
        data = torch.utils.data.TensorDataset(torch.arange(8.0)[:, None], torch.arange(8) % 2)
        generator = torch.Generator().manual_seed(0)
        loader = torch.utils.data.DataLoader(data, 2, shuffle=True, generator=generator)
        trainer = ptn.Trainer(nn.Linear(1, 2).init(0), optax.sgd(0.1), loss=F.cross_entropy)
        return trainer.fit(loader, **options)[0]

    fit(epochs=2, checkpoint=tmp_path / "run")
    assert ptn.tree_equal(fit(epochs=4, checkpoint=tmp_path / "run"), fit(epochs=4))


def test_a_tied_models_file_crosses_with_the_calls_that_the_manual_gives(tmp_path):
    path = tmp_path / "model.safetensors"
    like = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5)).tie("1.weight", "0.weight")
    theirs = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    theirs[1].weight = theirs[0].weight
    ours = like.init(0)
    ptn.save(path, ours)
    theirs.load_state_dict(safetensors.torch.load_file(path))
    assert theirs[1].weight is theirs[0].weight
    np.testing.assert_array_equal(theirs[1].weight.detach(), ours[0].weight)
    safetensors.torch.save_model(theirs, path)
    assert ptn.tree_equal(ptn.load(path, like), ours)
