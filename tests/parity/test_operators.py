"""Imported operators against PyTorch: on its own samples (`op_db`), and where they have kinks.

Each test imports one module that makes several calls, and compares values, dtypes and gradients.
"""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import pytreenet as ptn
from pytreenet.interop.operators import find_operator

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal import common_methods_invocations as samples_module

# PyTorch warns about many of its own samples. A warning of ours or of JAX's is still an error.
pytestmark = pytest.mark.filterwarnings(
    "ignore:::torch", "ignore:::.*test_operators", "ignore:::copyreg"
)

ENTRIES = {entry.full_name: entry for entry in samples_module.op_db}

# How many of an entry's samples a test takes, for each dtype.
IN_CI = {torch.float32: 3}
EXHAUSTIVE = {torch.float32: 10, torch.int64: 2, torch.bool: 1, torch.complex64: 1}

MOST_USED = """
    add mul div.no_rounding_mode div.floor_rounding pow remainder clamp where masked_fill eq sum
    mean var std amax max.reduction_with_dim argmax cumsum logsumexp linalg.vector_norm sort topk
    searchsorted view expand permute squeeze flatten unfold repeat roll tril select cat stack split
    chunk unbind constant_pad_nd arange linspace full_like to gather index_select index_add
    index_put scatter scatter_reduce.amax masked_scatter matmul addmm baddbmm einsum cdist
    linalg.solve fft.rfft stft softmax log_softmax nn.functional.linear nn.functional.conv2d
    nn.functional.conv_transpose1d nn.functional.max_pool2d nn.functional.avg_pool2d
    nn.functional.batch_norm nn.functional.layer_norm nn.functional.group_norm nn.functional.gelu
    nn.functional.embedding nn.functional.scaled_dot_product_attention nn.functional.cross_entropy
    nn.functional.interpolate.bilinear nn.functional.pad.reflect nn.functional.dropout
"""

# The entries of which `from_torch` refuses some or all samples. Their other samples must pass.
REFUSED = {
    "a shape depends on data": """
        argwhere bincount combinations masked_select narrow nonzero unique unique_consecutive
        tensor_split repeat_interleave nn.functional.one_hot nn.functional.ctc_loss
    """,
    "Python reads a tensor's values": """
        allclose equal item cov corrcoef nn.functional.gaussian_nll_loss linalg.lstsq
        linalg.lstsq.grad_oriented
    """,
    "it depends on PyTorch's memory or bits": "resize_ resize_as_ hash_tensor to_sparse",
    "it is rare, and has no JAX version here": """
        histogram histogramdd _segment_reduce.lengths _segment_reduce.offsets linalg.ldl_factor
        linalg.ldl_factor_ex linalg.ldl_solve special.airy_ai special.bessel_j0 special.bessel_j1
        special.bessel_y0 special.bessel_y1 special.modified_bessel_k0 special.modified_bessel_k1
        special.scaled_modified_bessel_k0 special.scaled_modified_bessel_k1
    """,
    "with integers it makes a constant that does not fit in int32": """
        masked.amax masked.amin masked.argmax masked.argmin masked.logsumexp
    """,
    "some of its dtypes or arguments have no JAX version here": """
        logspace logspace.tensor_overload logcumsumexp nn.functional.rms_norm
        _upsample_bilinear2d_aa
    """,
}

# The entries whose samples JAX's arrays cannot hold, or that PyTorch runs only on a GPU.
NOT_RUN = ("sparse.", "chalf", "as_strided.partial_views", "jiterator")

# PyTorch gives the elements that this overwrites a gradient, and fails its own numerical check.
WRONG_GRADIENT_IN_PYTORCH = ("as_strided_scatter",)
REASONS = {name: reason for reason, names in REFUSED.items() for name in names.split()}


class Calls(torch.nn.Module):
    """Makes each call on its own share of the inputs, and returns the tensors that they give."""

    def __init__(self, functions, counts):
        super().__init__()
        self.functions, self.counts = functions, counts

    def forward(self, *tensors):
        remaining = iter(tensors)
        return [
            pytree.tree_leaves(function(*(next(remaining) for _ in range(count))))
            for function, count in zip(self.functions, self.counts, strict=True)
        ]


def as_numpy(tensor):
    """The array that JAX would hold for a tensor."""
    dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(str(tensor.dtype).removeprefix("torch.")))
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return (tensor.float() if dtype == jnp.bfloat16 else tensor).numpy(force=True).astype(dtype)


def in_pytorch(function, tensors):
    """A call's results and whether it drew, with cotangents and the gradients that they give."""
    torch.manual_seed(0)
    before = torch.get_rng_state()
    results = pytree.tree_leaves(function(*(tensor.clone() for tensor in tensors)))
    drew = not torch.equal(before, torch.get_rng_state())
    cotangents = {
        place: torch.randn(y.shape, dtype=y.dtype)
        for place, y in enumerate(results)
        if y.requires_grad and not drew
    }
    inputs = {place: x for place, x in enumerate(tensors) if x.requires_grad and cotangents}
    gradients = inputs and torch.autograd.grad(
        [results[place] for place in cotangents],
        list(inputs.values()),
        list(cotangents.values()),
        materialize_grads=True,
    )
    return results, drew, cotangents, dict(zip(inputs, gradients, strict=True))


def assert_close(ours, theirs, what, tolerance):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), what
    if not jnp.issubdtype(theirs.dtype, jnp.inexact):
        np.testing.assert_array_equal(ours, theirs, err_msg=what)
        return
    tolerance = max(tolerance, 2 * float(jnp.finfo(theirs.dtype).eps))
    ours, theirs = (np.asarray(x).astype(complex) for x in (ours, theirs))
    finite = abs(theirs[np.isfinite(theirs)])
    typical = max(np.median(finite), 1) if finite.size else 1
    np.testing.assert_allclose(ours, theirs, tolerance, tolerance * typical / 10, err_msg=what)


def check(calls, tolerance=1e-3):
    """Import a module that makes the calls, each a function and its tensors, and compare."""
    functions, inputs = zip(*calls, strict=True)
    expected = [in_pytorch(function, tensors) for function, tensors in calls]
    module = Calls(functions, [len(tensors) for tensors in inputs])
    model = ptn.from_torch(module, *(x.detach() for tensors in inputs for x in tensors))

    @jax.jit
    def run(arrays, cotangents):
        def forward(varied):
            merged = [
                some.get(place, x)
                for some, every in zip(varied, arrays, strict=True)
                for place, x in enumerate(every)
            ]
            results = model(*merged, rng=0)
            pairs = zip(results, cotangents, strict=True)
            return [{place: ys[place] for place in places} for ys, places in pairs], results

        pairs = zip(arrays, expected, strict=True)
        varied = [{place: every[place] for place in gradients} for every, (*_, gradients) in pairs]
        _, pull_back, results = jax.vjp(forward, varied, has_aux=True)
        return results, pull_back(cotangents)[0]

    # JAX's complex gradients are the conjugates of PyTorch's.
    cotangents = pytree.tree_map(lambda x: as_numpy(x.conj()), [each[2] for each in expected])
    results, gradients = run(pytree.tree_map(as_numpy, list(inputs)), cotangents)
    for number, (wanted, drew, _, wanted_gradients) in enumerate(expected):
        for ours, theirs in zip(results[number], map(as_numpy, wanted), strict=True):
            if drew:  # tests/interop checks the distributions.
                ours, theirs = np.zeros_like(ours), np.zeros_like(theirs)
            assert_close(ours, theirs, f"a result of call {number}", tolerance)
        for place, gradient in wanted_gradients.items():
            ours, theirs = np.asarray(gradients[number][place]), as_numpy(gradient.conj())
            is_defined = np.isfinite(theirs)
            what = f"gradient {place} of call {number}"
            assert_close(ours[is_defined], theirs[is_defined], what, 3 * tolerance)


def without_arbitrary_parts(entry, sample, result):
    """A result, less what PyTorch leaves open: unset memory, signs of vectors, order of ties."""
    if "empty" in entry.name:
        return result.zero_()
    if entry.name in ("linalg.eigh", "linalg.svd", "svd", "linalg.eig"):
        return pytree.tree_map(torch.abs, list(sample.output_process_fn_grad(result)))
    if "cholesky" in entry.name and sample.input.is_complex():
        return pytree.tree_leaves(result)[0].abs()  # PyTorch's gradient assumes a real diagonal.
    has_ties = entry.name == "mode" or not getattr(sample.input, "is_floating_point", bool)()
    if has_ties and not sample.kwargs.get("stable"):
        if entry.name in ("sort", "topk", "kthvalue", "mode", "median", "nanmedian"):
            return result[0] if isinstance(result, tuple) else result
        if entry.name == "argsort":
            return sample.input.new_zeros(result.shape)
    return result


def as_call(entry, sample):
    if entry.full_name == "linalg.pinv.hermitian":  # PyTorch's gradient takes that for granted.
        sample.input = sample.input + sample.input.mH
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def function(*tensors):
        remaining = iter(tensors)
        # `from_torch` reads an int32 input as int64, but pivots must be int32.
        given = [
            next(remaining).to(leaf.dtype) if torch.is_tensor(leaf) else leaf for leaf in leaves
        ]
        args, kwargs = pytree.tree_unflatten(given, structure)
        results = without_arbitrary_parts(entry, sample, entry.op(*args, **kwargs))
        return [y if torch.is_tensor(y) else torch.full((), y) for y in pytree.tree_leaves(results)]

    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
    return function, [x.detach().resolve_conj().requires_grad_(x.requires_grad) for x in tensors]


def calls_of(entry, counts):
    """Samples that are spread evenly over the entry's list, for each dtype that it takes."""
    calls = []
    for dtype, count in counts.items():
        if (entry.name, dtype) == ("logcumsumexp", torch.float32):
            dtype = torch.float64  # In float32, PyTorch's gradient is 3e-3 off. JAX narrows this.
        if entry.supports_dtype(dtype, "cpu"):
            has_gradient = entry.supports_autograd and dtype in entry.supported_backward_dtypes(
                "cpu"
            )
            has_gradient &= entry.name not in WRONG_GRADIENT_IN_PYTORCH
            samples = list(entry.sample_inputs("cpu", dtype, requires_grad=has_gradient))
            count = min(count, len(samples))
            places = [(2 * each + 1) * len(samples) // (2 * count) for each in range(count)]
            calls += [as_call(entry, samples[place]) for place in places]
    return calls


@pytest.fixture
def plain_draws(monkeypatch):
    """PyTorch's samples restore the generator after a draw, which would hide that they drew."""
    monkeypatch.setattr(samples_module, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k))


@pytest.mark.parametrize("name", MOST_USED.split())
def test_the_most_used_operators(name, plain_draws):
    check(calls_of(ENTRIES[name], IN_CI))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ENTRIES)
def test_every_operator_matches_or_is_refused(name, plain_draws, record_property):
    calls = [] if name.startswith(NOT_RUN) else calls_of(ENTRIES[name], EXHAUSTIVE)
    if not calls:
        pytest.skip("This entry has no samples that are arrays on a CPU.")
    refused = 0
    for some in [[call] for call in calls] if name in REASONS else [calls]:
        try:
            check(some)
        except (NotImplementedError, ValueError) as error:
            is_refusal = isinstance(error, NotImplementedError) or "fit in int32" in str(error)
            if name not in REASONS or not is_refusal:
                raise
            refused += 1
    assert refused or name not in REASONS, "Take this entry out of REFUSED."
    record_property("samples", (len(calls) - refused, refused))


def all_overloads():
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace in ("aten", "prims"):
            yield getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def test_every_function_takes_the_arguments_of_each_overload_that_it_is_found_for():
    dropped = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "generator"}
    mismatched = []
    for overload in all_overloads():
        if function := find_operator(str(overload)):
            arguments = [a for a in overload._schema.arguments if a.name not in dropped]
            keywords = {a.name: None for a in arguments if a.kwarg_only}
            signature = inspect.signature(function)
            keywords |= {"rng": None} if "rng" in signature.parameters else {}
            try:
                signature.bind(*(a for a in arguments if not a.kwarg_only), **keywords)
            except TypeError:
                mismatched.append(str(overload._schema))
    assert mismatched == []


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=dtype.is_floating_point)


KINKS = [-3.0, -1.0, -0.5, -0.0, 0.0, 0.5, 1.0, 1.5, 2.5, 3.0, 6.0]
TIES = [[2.0, -1.0, 2.0, 0.0, -1.0], [0.0, 0.0, 0.0, 0.0, 0.0], [1.0, 3.0, -3.0, 3.0, 0.0]]
NOT_FINITE = [[1.0, np.nan, 3.0, -np.inf], [np.inf, 0.0, -2.0, 5.0], [-np.inf, 1.0, 2.0, -np.nan]]


def on_each(functions, *tensors):
    return [(function, list(tensors)) for function in functions]


def test_gradients_at_kinks():
    names = "abs relu relu6 hardtanh hardswish hardsigmoid leaky_relu elu selu celu softshrink"
    names += " hardshrink round sign frac sinc"
    functions = [getattr(F, name, None) or getattr(torch, name) for name in names.split()]
    functions += [
        lambda x: (x.clamp(-1, 1), x.clamp(min=0), x.clamp_max(0), x.clamp(1, -1)),
        lambda x: (x**0, x**1, x**2, x.abs() ** 1.5, 0 ** x.abs(), 2**x),
        lambda x: F.threshold(x, 0.5, 9),
    ]
    check(on_each(functions, tensor(KINKS)), 1e-5)


def test_functions_of_two_arrays_at_ties_zeros_and_either_sign():
    functions = [torch.maximum, torch.minimum, torch.fmax, torch.copysign, torch.atan2]
    functions += [
        lambda x, y: (x.clamp(min=y), x.clamp(max=y)),
        lambda x, y: x.abs() ** y.abs(),
        lambda x, y: torch.xlogy(x, y.abs()),
        lambda x, y: (x % y, torch.fmod(x, y)),
        lambda x, y: [torch.div(x, y, rounding_mode=mode) for mode in ("floor", "trunc")],
    ]
    calls = on_each(functions, tensor([[each] for each in KINKS]), tensor(KINKS))
    integers = tensor([[-7], [-6], [0], [7]], torch.int64), tensor([-3, -1, 2], torch.int64)
    check(calls + on_each([*functions[-2:], torch.pow, torch.div], *integers), 1e-5)


def test_reductions_with_ties_and_zeros():
    functions = [torch.max, torch.median, torch.argmin, lambda x: x.argmax(1)]
    functions += [
        lambda x: (x.amax(1), x.amin(0), *x.max(1), *x.min(0)),
        lambda x: (*x.sort(stable=True), *x.sort(descending=True, stable=True)),
        lambda x: (*x.cummax(1), *x.cummin(1), x.prod(1), x.cumprod(1)),
        lambda x: [x.norm(p, 1) for p in (0.5, 1, 2, 3, np.inf)],
        lambda x: (x.std(1), x.var(1, correction=0), x.var(1, correction=2.5), F.normalize(x)),
        lambda x: (torch.cdist(x, x), torch.cdist(x, x, np.inf), F.pdist(x)),
    ]
    check(on_each(functions, tensor(TIES)), 1e-5)


def test_nan_and_infinity():
    functions = [
        lambda x: (x.amax(1), x.max(), *x.max(1), *x.min(1), *x.cummax(1), *x.median(1)),
        lambda x: (*x.sort(), *x.sort(descending=True), *x.topk(2), *x.topk(2, largest=False)),
        lambda x: (x.clamp(0, 2), x.relu(), x.sign(), x.abs(), x.nan_to_num(), x.bool()),
        lambda x: (x.maximum(x[1]), x.fmin(x[1]), x[1].clamp(min=x), x.logsumexp(1)),
        lambda x: torch.bucketize(x, torch.arange(3.0)),
    ]
    check(on_each(functions, torch.tensor(NOT_FINITE)), 1e-5)


def test_dtypes_are_promoted_before_computing():
    functions = [
        lambda half, byte, one: (half * 1e-7 * 1e7, half * one, half + byte, half > 0.1),
        lambda half, byte, one: (byte + 200, byte * one, byte / 7, byte * 0.1, byte > 99.5),
        lambda half, byte, one: (byte.sum(), byte.cumsum(0), (byte > 3).sum(), byte - byte.long()),
        lambda half, byte, one: (torch.cat([half, byte]), torch.where(byte > 3, byte, 0.5)),
        lambda half, byte, one: (half.bfloat16() + half, (half * -3).int(), byte.sqrt()),
    ]
    half = torch.tensor([0.1, 1.0, 300.0], dtype=torch.float16)
    check(on_each(functions, half, tensor([3, 99, 250], torch.uint8), torch.tensor(1.5)), 1e-6)


def test_writing_by_a_mask_and_through_views():
    def written(write):
        def function(x, row):
            x = x.clone()
            write(x, row)
            return x

        return function

    writes = [
        lambda x, row: x.__setitem__(x > 0, 7),
        lambda x, row: x.__setitem__(x[:, 0] > 0, row),
        lambda x, row: x.__setitem__((slice(None), row > 0), row[0]),
        lambda x, row: x.index_put_([x[:, 0] > 0], row, accumulate=True),
        lambda x, row: x.masked_scatter_(x > 1, row),
        lambda x, row: x.diagonal(1).mul_(row[:3]),
        lambda x, row: x.unfold(1, 2, 3).zero_(),
        lambda x, row: x.narrow(1, -2, 2).copy_(row[:2]),
        lambda x, row: x.fill_diagonal_(4),
        lambda x, row: x.scatter_reduce_(1, (x > 0).long(), x + row, "prod"),
    ]
    check(on_each(map(written, writes), tensor(TIES), tensor([1.0, -2.0, 3.0, -4.0, 5.0])), 1e-5)


def test_operators_of_which_pytorch_has_no_samples():
    aten = torch.ops.aten
    geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    window = [2, 2], [2, 2], [0, 0]
    windows = "hann", "hamming", "blackman", "bartlett", "kaiser"

    def max_pool_backward(x, w):
        y, indices = F.max_pool2d(x, 2, return_indices=True)
        return aten.max_pool2d_with_indices_backward(y, x, *window, [1, 1], False, indices)

    functions = [
        max_pool_backward,
        lambda x, w: aten.convolution_backward(x, x, w, [3], *geometry, [True] * 3),
        lambda x, w: aten.avg_pool2d_backward(x[..., :2, :3], x, *window, False, True, None),
        lambda x, w: aten._adaptive_avg_pool2d_backward(x[..., :3, :4], x),
        lambda x, w: [
            torch._weight_norm(w, w[:, :1, :1, :1], 0),
            torch._weight_norm(w, x.sum(), -1),
        ],
        lambda x, w: aten._fft_c2r(aten._fft_r2c(x, [2, 3], 1, True), [2, 3], 2, 6),
        lambda x, w: (torch.fft.fftfreq(5, 0.5), torch.fft.rfftfreq(6)),
        lambda x, w: F.affine_grid(w[0, :, :2], [3, 1, 4, 5], align_corners=False),
        lambda x, w: [
            getattr(torch, f"{name}_window")(length, periodic)
            for name in windows
            for length, periodic in [(1, True), (6, True), (7, False)]
        ],
    ]
    torch.manual_seed(0)
    x, w = (torch.randn(shape, requires_grad=True) for shape in [(2, 3, 4, 6), (3, 3, 3, 3)])

    def experts(rows, weights):
        return torch._grouped_mm(rows, weights, torch.tensor([2, 2, 5], dtype=torch.int32))

    operands = [torch.randn(shape).bfloat16() for shape in [(5, 8), (3, 8, 8)]]
    check([*on_each(functions, x, w), (experts, operands)], 1e-4)


def test_recurrent_operators():
    def call(layer, x):
        names, weights = zip(*layer.named_parameters(), strict=True)

        def function(x, *weights):
            return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), x)

        return function, [x, *(weight.detach().requires_grad_() for weight in weights)]

    torch.manual_seed(0)
    x = torch.randn(4, 2, 3, requires_grad=True)
    layers = [
        torch.nn.LSTM(3, 5, 2, bidirectional=True, batch_first=True),
        torch.nn.LSTM(3, 5, bias=False, proj_size=2),
        torch.nn.GRU(3, 5),
        torch.nn.RNN(3, 5, nonlinearity="relu"),
    ]
    cells = [torch.nn.LSTMCell(3, 5), torch.nn.GRUCell(3, 5), torch.nn.RNNCell(3, 5, bias=False)]
    first = x[0].detach().requires_grad_()
    check([call(layer, x) for layer in layers] + [call(cell, first) for cell in cells], 1e-4)
