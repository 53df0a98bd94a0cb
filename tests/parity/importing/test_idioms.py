"""Hand-written PyTorch code gives the same outputs, gradients and state, at several sizes."""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import pytreenet as ptn
from tests.parity.importing.agreement import assert_same_outputs, assert_same_step

IDIOMS = {}
SHARED_RELU = nn.ReLU(inplace=True)


def idiom(**parts):
    """Make `function(self, x)` the forward of a module with these parts. x is (batch, time, 6)."""

    def register(function):
        def __init__(self):
            nn.Module.__init__(self)
            self.fc = nn.Linear(6, 6)
            for name, make in parts.items():
                setattr(self, name, make())

        def forward(self, x):
            return function(self, self.fc(x))

        members = {"__init__": __init__, "forward": forward}
        IDIOMS[function.__name__] = type(function.__name__, (nn.Module,), members)

    return register


@idiom()
def sizes_as_numbers(self, x):
    batch, time, width = x.shape
    heads = x.view(batch, time, 2, width // 2).transpose(1, 2)
    scores = heads @ heads.mT / math.sqrt(time) + torch.arange(time) / batch
    scores = scores.masked_fill(torch.ones(time, time).triu(1).bool(), -math.inf)
    mixed = (scores.softmax(-1) @ heads).transpose(1, 2).contiguous().view(batch * time, -1)
    return mixed, x[:, time // 2 :].sum(1) / (time - time // 2), x.std(1), x.max(-1).values


@idiom()
def branches_on_sizes(self, x):
    if x.shape[1] % 2:
        x = F.pad(x, (0, 0, 0, 1), value=2.0)
    return (x * 2 if len(x) > 2 else x).squeeze()


@idiom(norm=lambda: nn.BatchNorm1d(6, momentum=None))
def asks_whether_a_size_is_an_int(self, x):
    return self.norm(x.mT) * isinstance(x.shape[0], int)


@idiom()
def views_of_several_tensors(self, x):
    rows, columns = torch.meshgrid(x[0, 0], x[0, :, 0], indexing="ij")
    windows = x.as_strided((2, 3), (3, 1), 1)
    return rows * columns, windows, F.mse_loss(x, x.flip(0))


@idiom()
def loops_over_time(self, x):
    state, states = x.new_zeros(x.size(0), 6), x.new_empty(x.shape)
    for step in range(x.size(1)):
        state = torch.tanh(self.fc(state) + x[:, step])
        states[:, step] = state
    return states


@idiom()
def writes_through_views(self, x):
    y = x * 2
    first, second = y[..., :3], y.narrow(-1, 2, 3)
    first += 1
    flipped = y.transpose(0, 1)
    flipped[0, :, ::2] = 5.0
    y.view(-1)[1].mul_(3)
    y[y > 1.5] = 0.25
    mask = torch.zeros(x.shape, dtype=torch.bool)
    mask[..., 1:3] = True
    mask |= x > 1
    y.unsqueeze_(0)
    return y, first * 1, second, flipped.clone(), x.masked_fill(mask, 1)


@idiom(block=lambda: nn.Sequential(nn.LeakyReLU(0.2, inplace=True), nn.Linear(6, 6)))
def child_overwrites_its_input(self, x):
    return torch.cat([x, self.block(x)], -1)


@idiom(first=lambda: SHARED_RELU, second=lambda: nn.Sequential(SHARED_RELU))
def shares_a_layer_that_works_in_place(self, x):
    y = -x
    return self.first(x) * self.second(y) + x + y


@idiom(same=nn.Identity, flat=nn.Flatten, relu=lambda: nn.ReLU(inplace=True))
def children_return_views(self, x):
    x = x * 1
    flat = self.flat(self.same(x))
    flat -= 0.5
    self.relu(flat[:, :4])
    return x


@idiom(teacher=lambda: nn.Linear(6, 6))
def stops_gradients(self, x):
    with torch.no_grad():
        target = self.teacher(x) * x
    rounded = x + (x.round() - x).detach()
    clipped = x * 3
    clipped.data.clamp_(-1, 1)
    return x * target + rounded + x.data * x + clipped + x * x.abs().max().item()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient, None


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(x, threshold):
        return (x > threshold).float(), x.argmax(-1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output[0])

    @staticmethod
    def backward(ctx, gradient, _):
        x, threshold, spikes = ctx.saved_tensors
        slope = gradient.clone() / (1 + (x - threshold).abs())
        slope[spikes > 0] = 0.5
        return slope, -slope


reverse = Reverse.apply


@idiom(threshold=lambda: nn.Parameter(torch.randn(6)))
def custom_gradients(self, x):
    return reverse(x, 0.3) * x + Spike.apply(x, self.threshold)[0]


@idiom(inner=lambda: nn.Sequential(nn.Linear(6, 6), nn.Tanh()))
def checkpoints(self, x):
    x = checkpoint(self.inner, x, use_reentrant=False)
    return checkpoint(self.inner, x, use_reentrant=True)


@idiom()
def chooses_with_cond(self, x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos() * 2, (x,))


class NormAndAct(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT.relu()


@idiom(
    norm=lambda: NormAndAct(6),
    average=lambda: nn.Buffer(torch.zeros(6)),
    peak=lambda: nn.Buffer(torch.zeros(2, 6)),
    seen=lambda: nn.Buffer(torch.tensor(2**24)),
    order=lambda: nn.Buffer(torch.tensor([5, 0, 3, 1, 2, 4])),
)
def keeps_statistics(self, x):
    if self.training:
        self.average = 0.9 * self.average + 0.1 * x.detach().mean((0, 1))
        self.peak[1] = x.detach().amax((0, 1))
        self.seen += 1
    return self.norm(x[..., self.order] * self.average) * (self.seen - 2**24)


@idiom(last=lambda: nn.Buffer(torch.ones(6)), before=lambda: nn.Buffer(torch.zeros(6)))
def shifts_buffers_along(self, x):
    oldest = self.before
    if self.training:
        self.before, self.last = self.last, x.detach().mean((0, 1))
    return x + self.before, oldest


@idiom(rnn=lambda: nn.LSTM(6, 4, batch_first=True))
def asks_what_a_layer_is(self, x):
    self.rnn.flatten_parameters()
    _, state = self.rnn(x)
    return state[0] if isinstance(self.rnn, nn.LSTM) else state[-1]


@idiom()
def uses_distributions(self, x):
    normal = torch.distributions.Normal(x, x.exp())
    prior = torch.distributions.Normal(0.0, 1.0)
    entropy = torch.distributions.Categorical(logits=x).entropy()
    return normal.log_prob(x * 2), torch.distributions.kl_divergence(normal, prior), entropy


@functools.lru_cache
def triangle(size):
    return torch.ones(size, size).tril()


RAMPS = {}


@idiom()
def keeps_tensors_in_global_caches(self, x):
    if "ramp" not in RAMPS:
        RAMPS["ramp"] = torch.arange(6.0)
    return x @ triangle(6) + RAMPS["ramp"]


@idiom(
    clipped=lambda: nn.Linear(6, 6),
    binary=lambda: nn.Linear(6, 6),
    kept=lambda: nn.Buffer(torch.zeros(6)),
)
def writes_its_weights(self, x):
    if not self.training:
        return self.clipped(x)
    self.clipped.weight.data.clamp_(-0.1, 0.1)
    self.binary.bias.data *= 0.5
    real = self.binary.bias.data
    self.binary.bias.data = real.sign()
    x = self.binary(self.clipped(x))
    self.binary.bias.data = real
    self.kept.copy_(x.mean((0, 1)))
    return x * self.kept


@idiom(
    inner=lambda: nn.Linear(6, 6), critic=lambda: nn.Linear(6, 6), teacher=lambda: nn.Linear(6, 6)
)
def swaps_and_freezes_weights(self, x):
    x = torch.func.functional_call(self.inner, {"weight": self.fc.weight * 2}, (x,))
    self.critic.requires_grad_(False)
    x = self.critic(x)
    self.critic.requires_grad_(True)
    with torch.inference_mode():
        target = self.teacher(x) * 2
    return x + target.clone()


@idiom(block=lambda: nn.Sequential(nn.Dropout(0.0), nn.ELU(inplace=True), nn.Linear(6, 6)))
def an_idle_dropout_returns_its_input(self, x):
    return self.block(x) + x


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()


@idiom()
def functions_in_place_and_with_no_backward(self, x):
    x = x * 1
    Double.apply(x)
    return x * Round.apply(x.detach())


@idiom(model=lambda: nn.Transformer(6, 2, 1, 1, 8, dropout=0.0, batch_first=True))
def a_stock_transformer_with_a_mask(self, x):
    mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
    return self.model(x, x.flip(1), tgt_mask=mask)


class Stash(nn.Module):
    def forward(self, x, notes, scale=1.0):
        notes.seen = x.sin()
        return {"scaled": x * scale, "time": x.shape[1], "nothing": None}


class Notes:
    pass


@idiom(stash=Stash)
def passes_objects(self, x):
    notes = Notes()
    result = self.stash(x, notes, scale=0.5)
    return result["scaled"] + notes.seen / result["time"]


@idiom(
    lstm=lambda: nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True),
    attention=lambda: nn.MultiheadAttention(8, 2, batch_first=True),
    encoder=lambda: nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True),
)
def stock_sequence_layers(self, x):
    x, (hidden, _) = self.lstm(x)
    x, weights = self.attention(x, x, x)
    return self.encoder(x), hidden, weights


def weight_normed():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(6, 6))


@idiom(
    old=weight_normed,
    new=lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
    spectral=lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
)
def parametrised_weights(self, x):
    return self.spectral(self.new(self.old(x)))


@idiom(
    scales=lambda: nn.ParameterList([torch.randn(6), torch.randn(6)]),
    shifts=lambda: nn.ParameterDict({"a": torch.randn(6)}),
    heads=lambda: nn.ModuleDict({"a": nn.Linear(6, 2), "b": nn.Linear(6, 3)}),
    step=lambda: nn.Linear(6, 6),
    table=lambda: torch.randn(6),
)
def containers_and_constants(self, x):
    x = self.step(x * self.scales[0] + self.scales[1] * self.shifts["a"] + self.table)
    return {name: head(x) for name, head in self.heads.items()}


@idiom(drop=lambda: nn.Dropout(0.9))
def changes_a_child_while_running(self, x):
    self.drop.eval()
    return self.drop(x)


@pytest.mark.filterwarnings("ignore:None of the inputs have", "ignore:The .grad attribute")
@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_agrees_with_pytorch(name):
    torch.manual_seed(0)
    module = IDIOMS[name]()
    model = ptn.from_torch(module, torch.randn(1, 4, 6))
    assert_same_step(model, module, torch.randn(3, 5, 6))

    model = model.load_state_dict(module.state_dict()).eval()
    for shape in [(2, 4, 6), (3, 6, 6)]:
        assert_same_outputs(model, module.eval(), torch.randn(shape))


def test_a_custom_gradient_can_be_differentiated_again():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x * x.exp()
            ctx.save_for_backward(x, y)
            return y

        @staticmethod
        def backward(ctx, gradient):
            x, y = ctx.saved_tensors
            return gradient * (x.exp() + y)

    class Squared(nn.Module):
        def forward(self, x):
            return Scaled.apply(x) ** 2

    model = ptn.from_torch(Squared(), torch.zeros(()))
    expected = jax.grad(jax.grad(lambda x: (x * jnp.exp(x)) ** 2))(0.7).item()
    assert jax.grad(jax.grad(lambda x: model(x)))(0.7).item() == pytest.approx(expected, rel=1e-5)


def test_a_closure_reads_the_imported_weights():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.fc = nn.Parameter(torch.randn(3)), nn.Linear(3, 3)
            self.stages = [self.fc, lambda x: x * self.gain]
            self.shifts = [self.fc.bias]

        def forward(self, x):
            return self.stages[1](self.stages[0](x)) + self.shifts[0]

    module, x = Gated(), torch.randn(2, 3)
    assert_same_step(ptn.from_torch(module, x), module, x)


def test_pytorchs_forward_hooks_are_part_of_the_import():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
    module[0].register_forward_hook(lambda layer, args, output: output * layer.bias)
    module.register_forward_pre_hook(lambda layer, args: args[0] + 1)
    x = torch.randn(2, 3)
    assert_same_step(ptn.from_torch(module, x), module, x)
