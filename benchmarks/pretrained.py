"""ResNet-18 images a second and GPT-2 tokens a second, beside PyTorch. Prints Markdown."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks import beside_torch
from benchmarks.timing import interleaved, print_header, print_row
from pytreenet.models import GPT2, ResNet

Calls = dict[str, Callable[[], np.ndarray]]


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x):
        return self.branch(x).add_(self.shortcut(x)).relu_()


def torch_resnet18(state: dict[str, torch.Tensor]) -> nn.Module:
    """Set up for inference: BatchNorm folded into the convolutions, in place, channels last."""

    def load(layer: nn.Module, name: str) -> nn.Module:
        layer.load_state_dict({key: state[f"{name}.{key}"] for key in layer.state_dict()})
        return layer.eval()

    def conv(name: str, norm: str, stride: int) -> nn.Module:
        outputs, inputs, size, _ = state[f"{name}.weight"].shape
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return fuse_conv_bn_eval(load(layer, name), load(nn.BatchNorm2d(outputs), norm))

    layers = [conv("conv1", "bn1", 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    for at in (f"layer{stage}.{block}." for stage in (1, 2, 3, 4) for block in (0, 1)):
        stride, shortcut = 1, nn.Identity()
        if at + "downsample.0.weight" in state:
            stride, shortcut = 2, conv(at + "downsample.0", at + "downsample.1", 2)
        first, second = conv(at + "conv1", at + "bn1", stride), conv(at + "conv2", at + "bn2", 1)
        layers.append(Residual(nn.Sequential(first, nn.ReLU(True), second), shortcut))
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), load(nn.Linear(512, 1000), "fc")]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last).eval()


def resnet(batch: int, compiled: bool) -> tuple[int, Calls]:
    model = ResNet.from_pretrained("timm/resnet18.a1_in1k")
    peer = torch_resnet18({k: torch.tensor(np.asarray(v)) for k, v in model.state_dict().items()})
    images = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)
    ours, theirs = (
        jax.device_put(images),
        torch.tensor(images).to(memory_format=torch.channels_last),
    )
    forward = jax.jit(ResNet.__call__)
    calls = {"pytreenet": lambda: np.asarray(forward(model, ours))}
    calls["eager"] = lambda: peer(theirs).numpy()
    if compiled:
        frozen = torch.compile(peer, dynamic=False)
        calls["compiled"] = lambda: frozen(theirs).numpy()
    return batch, calls


def gpt2(batch: int, prompt: int, new: int, compiled: bool) -> tuple[int, Calls]:
    """Greedy, with no end token, so that both make every token. The time includes the prompt."""
    model = GPT2.from_pretrained("distilbert/distilgpt2").replace(eos_token_id=None)
    ids = np.random.default_rng(0).integers(0, 50000, (batch, prompt))

    peer = functools.partial(beside_torch.generating, "distilbert/distilgpt2", ids, new)
    calls = {"pytreenet": lambda: np.asarray(model.generate(ids, new)), "eager": peer(False)}
    if compiled:
        calls["compiled"] = peer(True)
    return batch * new, calls


WORKLOADS = {
    "resnet-1": ("ResNet-18, images, batch 1", functools.partial(resnet, 1)),
    "resnet-16": ("ResNet-18, images, batch 16", functools.partial(resnet, 16)),
    "gpt2-1": ("distilgpt2, 40 tokens after 16, batch 1", functools.partial(gpt2, 1, 16, 40)),
    "gpt2-8": ("distilgpt2, 40 tokens after 16, batch 8", functools.partial(gpt2, 8, 16, 40)),
    "gpt2-long": ("distilgpt2, 40 tokens after 512, batch 1", functools.partial(gpt2, 1, 512, 40)),
}


def main() -> None:
    parser = beside_torch.make_parser("pretrained", __doc__, WORKLOADS)
    options = parser.parse_args()
    beside_torch.start("Images or tokens a second, in float32.", is_inference=True)
    print_header("workload", "pytreenet", "PyTorch", "`torch.compile`", "speed-up over the better")
    for name in options.only:
        title, prepare = WORKLOADS[name]
        torch.compiler.reset()
        items, calls = prepare(not options.no_compile)
        with torch.inference_mode():
            results = {key: call() for key, call in calls.items()}
            for key, result in results.items():
                if not np.allclose(result, results["pytreenet"], rtol=0, atol=1e-3):
                    raise SystemExit(f"{name}: {key} PyTorch and pytreenet give different results.")
            rates = {k: items / t for k, t in interleaved(calls, options.rounds, 0.3).items()}
        ours = rates.pop("pytreenet")
        peers = (f"{rates[key]:.0f}" if key in rates else "-" for key in ("eager", "compiled"))
        print_row(title, f"{ours:.0f}", *peers, f"{ours / max(rates.values()):.2f}x")


if __name__ == "__main__":
    main()
