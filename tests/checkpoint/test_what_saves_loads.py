"""Whatever `save` accepts, `load` reads. Anything else is refused before a file is touched."""

import errno
import fcntl
import json
import os
import pickle
import random
import shutil
import sys
import tracemalloc

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import pytreenet as ptn
from pytreenet import nn
from pytreenet.checkpoint.format import to_metadata
from pytreenet.checkpoint.reading import opened
from pytreenet.nn import functional as F

SUFFIXES = [".safetensors", ".orbax"]
X = np.arange(6, dtype=np.float32).reshape(2, 3)

NAME_PARTS = [
    *("a", "0", "é", "模型", "😀", "²", " ", ".", "/", "\\", "*", "[0]", "#1", '"', "", "members"),
    *("model", "block", "pytreenet/", "__metadata__", "\0", "\n", "\x1b[2J", "\ud800", "\udcff"),
]
ODD_KEYS = [0, -1, 1.5, None, True, (1, "a"), b"b"]
PATH_PARTS = [
    *(
        "a",
        "run 1",
        "é",
        "模型",
        "[1]",
        "[",
        "]",
        "*",
        "?",
        "{a,b}",
        "~",
        "%20",
        "#",
        "|",
        ":",
        "'",
    ),
    *("\\", "._", ".", "-", "\n", "\x1b[2J", "\udcff", ".__lock", ".orbax", ".json", "x" * 100),
]
DTYPES = ["bool", "int8", "uint16", "int32", "float16", "bfloat16", "float8_e5m2", "complex64"]


class Box(ptn.Module):
    value: object


class LazyWidth(ptn.Module):
    """A lazy layer that gets no array."""

    def build(self, x):
        self.width = x.shape[-1]

    def forward(self, x):
        return x / self.width


@pytest.fixture(scope="module")
def model():
    return nn.Linear(3, 2).load_state_dict({"weight": X, "bias": [7, 8]})


def filled(model, seed):
    """The model with random bits in all of its arrays. Nothing is compiled for that."""
    rng = np.random.default_rng(seed)

    def draw(leaf):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(rng.integers(0, 99, (*leaf.shape, 2), np.uint32))
        return jax.device_put(rng.integers(0, 9, leaf.shape).astype(leaf.dtype))

    return jax.tree.map(draw, model)


def random_key(rand):
    if rand.random() < 0.15:
        return rand.choice(ODD_KEYS)
    return "".join(rand.choices(NAME_PARTS, k=rand.choice([1, 1, 2, 3])))


def random_layer(rand, depth=2):
    """An uninitialised layer that takes and gives three features."""
    kind = rand.randrange(8 if depth else 4)
    if kind < 4:
        return [nn.Linear(3, 3), nn.Dense(3, "relu"), nn.BatchNorm1d(3), LazyWidth()][kind]
    if kind == 4:
        pair = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        return pair.tie(*rand.choice([("1", "0"), ("1.weight", "0.weight")]))
    inner = nn.Sequential(nn.Linear(3, 3), random_layer(rand, depth - 1))
    return nn.Scan(inner, 2) if kind < 7 else inner


def random_tree(rand, depth=2):
    """A function that makes a tree. With `True`, its lazy layers are built and all is drawn."""
    kind = rand.randrange(7) if depth else rand.randrange(4)
    if kind < 2:
        array = np.zeros(rand.choice([(), (0,), (2, 0), (3,)]), jnp.dtype(rand.choice(DTYPES)))
        return lambda _: array
    if kind == 2:
        return lambda is_whole: ptn.Buffer(jax.random.key(0))
    if kind == 3:
        layer = random_layer(rand)
        layer = nn.Ensemble(nn.Sequential(nn.Linear(3, 3), layer), 2) if depth == 1 else layer
        return lambda is_whole: shapes_of(layer) if is_whole else layer
    items = {random_key(rand): random_tree(rand, depth - 1) for _ in range(rand.randint(1, 3))}
    if kind == 4:
        return lambda is_whole: [item(is_whole) for item in items.values()]
    return lambda is_whole: {key: item(is_whole) for key, item in items.items()}


def shapes_of(layer):
    return jax.eval_shape(lambda: layer.init(0, X))


def random_path(rand, folder, suffix):
    """A path beneath `folder`, which is also the home and the working directory."""
    parts = ["".join(rand.choices(PATH_PARTS, k=2)) for _ in range(rand.randint(1, 2))]
    relative = "/".join(f"{rand.choice(['', 'd'])}{part}d" for part in parts) + suffix
    spelling = rand.randrange(6)
    if spelling == 0:
        (folder / f"link{suffix}").symlink_to(folder / relative)
        return folder / f"link{suffix}"
    if spelling == 1 and suffix == ".orbax":
        return f"{relative}/"
    return [f"{folder}/", "~/", "./", "", "unmade/../"][spelling - 1] + relative


def files_beneath(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def check_save(path, model, like, folder):
    """Return whether `save` accepts the model, after checking its promise in either case."""
    before = files_beneath(folder)
    try:
        ptn.save(path, model)
    except ValueError as error:
        assert type(error) is ValueError and str(error).isprintable()
        assert "Rename" in str(error) or "Choose another folder" in str(error)
        assert files_beneath(folder) == before
        return False
    assert ptn.tree_equal(ptn.load(path, like), model)
    return True


@pytest.mark.parametrize(
    ("suffix", "seeds"),
    [
        (".safetensors", range(12)),
        (".orbax", range(12, 14)),
        pytest.param(".safetensors", range(14, 90), marks=pytest.mark.long),
        pytest.param(".orbax", range(90, 105), marks=pytest.mark.long),
    ],
)
def test_random_trees_with_random_names_load_or_are_refused(tmp_path, model, suffix, seeds):
    path, accepted = tmp_path / f"model{suffix}", 0
    ptn.save(path, model)
    for seed in seeds:
        rand = random.Random(seed)
        items = {random_key(rand): random_tree(rand) for _ in range(2)}
        whole, like = (
            nn.ModuleDict({key: item(is_whole) for key, item in items.items()})
            for is_whole in (True, False)
        )
        accepted += check_save(path, filled(whole, seed), like, tmp_path)
    assert accepted >= len(seeds) / 2


@pytest.mark.parametrize(
    ("suffix", "seeds"),
    [
        (".safetensors", range(40)),
        (".orbax", range(4)),
        pytest.param(".orbax", range(4, 40), marks=pytest.mark.long),
    ],
)
def test_random_paths_load_or_are_refused(tmp_path, monkeypatch, model, suffix, seeds):
    accepted = 0
    for seed in seeds:
        folder = tmp_path / str(seed)
        folder.mkdir()
        monkeypatch.chdir(folder)
        monkeypatch.setenv("HOME", str(folder))
        path = random_path(random.Random(seed), folder, suffix)
        accepted += check_save(path, model, nn.Linear(3, 2), folder)
    assert accepted == len(seeds) if suffix == ".safetensors" else accepted >= len(seeds) / 2


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(7))
def test_a_random_trainer_loads_whole_as_its_model_and_as_one_member(tmp_path, seed):
    rand, path = random.Random(seed), tmp_path / f"run{SUFFIXES[seed % 2]}"
    member = nn.Sequential(nn.Dense(3), LazyWidth(), random_layer(rand))
    ensemble = filled(shapes_of(nn.Ensemble(member, 2)), seed)
    like = ptn.Trainer(ensemble, optax.sgd(0.1, momentum=0.9), loss=F.mse_loss)
    trainer = filled(like, seed + 1)
    ptn.save(path, trainer)
    assert ptn.tree_equal(ptn.load(path, like), trainer)
    assert ptn.tree_equal(ptn.load(path, nn.Ensemble(member, 2)), trainer.model)
    assert ptn.tree_equal(ptn.load(path, member), trainer.model.members)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_ensembles_file_loads_into_one_member_as_a_stack(tmp_path, suffix):
    path, member = tmp_path / f"model{suffix}", nn.Sequential(nn.Dense(4), nn.LayerNorm(4))
    ensemble = filled(shapes_of(nn.Ensemble(member, 5)), 0)
    ptn.save(path, ensemble)
    assert ptn.tree_equal(nn.Ensemble(ptn.load(path, member)), ensemble)
    assert ptn.tree_equal(ptn.load(path, filled(ensemble.members, 1)), ensemble.members)
    assert ptn.tree_equal(ptn.load(path, member, rename={"members.": ""}), ensemble.members)


def test_an_ensemble_from_the_first_release_loads_into_one_member(tmp_path):
    path, ensemble = tmp_path / "old", filled(shapes_of(nn.Ensemble(nn.Conv2d(2, 2, 2), 2)), 0)
    ptn.save(path, ensemble)
    with opened(path) as file:
        old = {key: file.manifest[key] for key in ("class", "trainer", "ties", "built", "arrays")}
    save_file(load_file(path), path, to_metadata(old))
    assert ptn.tree_equal(ptn.load(path, nn.Conv2d(2, 2, 2)), ensemble.members)
    with pytest.raises(ptn.CheckpointError, match="wrong size"):
        _ = ptn.load(path, nn.Conv1d(2, 2, 2))


def test_an_empty_buffer_within_a_scan_is_filled(tmp_path):
    def scan(cache):
        return nn.Scan(nn.Scan(nn.Linear(3, 3).register_buffer("cache", cache), 2), 3)

    model = filled(shapes_of(scan(np.zeros(4))), 0)
    assert check_save(tmp_path / "model", model, scan(None), tmp_path)


def test_a_tie_within_a_scan_and_a_key_in_an_empty_buffer_return(tmp_path):
    pair = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    scan = filled(shapes_of(nn.Scan(pair.tie("1.weight", "0.weight"), 2)), 0)
    assert check_save(tmp_path / "scan", scan, nn.Scan(pair, 2), tmp_path)
    key = Box(ptn.Buffer(jax.random.key(3)))
    assert check_save(tmp_path / "key", key, Box(ptn.Buffer(None)), tmp_path)


@pytest.mark.parametrize(
    ("name", "suffix", "is_accepted"),
    [
        ("__metadata__", ".safetensors", False),
        ("__metadata__", ".orbax", True),
        ("pytreenet/x", ".safetensors", True),
        ("pytreenet/x", ".orbax", True),
        (".hidden", ".safetensors", True),
        ("\ud800", ".safetensors", False),
        ("\ud83d" + "\ude00", ".orbax", False),
    ],
    ids=ascii,
)
def test_a_reserved_name_loads_or_is_refused(tmp_path, name, suffix, is_accepted):
    model = nn.ModuleDict({name: X})
    assert check_save(tmp_path / f"model{suffix}", model, filled(model, 0), tmp_path) == is_accepted


def test_two_arrays_of_one_name_are_refused(tmp_path):
    scan = filled(shapes_of(nn.Scan(nn.Linear(3, 3), 2)), 0)
    hidden = Box(ptn.Buffer(X, persistent=False))
    for clash in ({"a": scan, "a.0.bias": X}, {"a": hidden, "a.value": X}):
        assert not check_save(tmp_path / "model", nn.ModuleDict(clash), None, tmp_path)
    with pytest.raises(ValueError, match=r"Two arrays have the dotted name 'a\.0\.bias'"):
        nn.ModuleDict({"a": scan, "a.0.bias": X}).state_dict()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_numpy_leaves_load_as_jax_would_hold_them(tmp_path, suffix):
    path, like = tmp_path / f"model{suffix}", Box([X, X, X[0, 0, ...]])
    leaves = iter([X.astype(">f4"), X.astype(np.float64), np.float32(0.5)])
    ptn.save(path, jax.tree.map(lambda _: next(leaves), like))
    assert ptn.tree_equal(ptn.load(path, like), Box([X, X, np.array(0.5, np.float32)]))
    for leaf in (np.array(["a"]), np.array([None]), np.ones(1, "m8[s]"), np.array([2**40])):
        with pytest.raises((TypeError, ValueError), match=r"value (is|holds) "):
            ptn.save(path, jax.tree.map(lambda _, leaf=leaf: leaf, Box(X)))


def test_a_model_that_computes_in_64_bits_is_still_not_rounded(tmp_path):
    with jax.enable_x64():
        wide = Box(np.array([0.1]))
    ptn.save(tmp_path / "model", wide)
    with pytest.raises(ptn.CheckpointError, match="jax_enable_x64"):
        _ = ptn.load(tmp_path / "model", Box(np.zeros(1)))


def test_a_key_of_a_custom_generator_is_refused(tmp_path):
    stock = jax.extend.random.threefry_prng_impl
    parts = {name: getattr(stock, name) for name in ("seed", "split", "random_bits", "fold_in")}
    impl = jax.extend.random.define_prng_impl(key_shape=(2,), name="mine", **parts)
    with pytest.raises(TypeError, match="custom generator"):
        ptn.save(tmp_path / "model", Box(jax.random.key(0, impl=impl)))


@pytest.mark.parametrize("folder", ["a[1]", "a\\b", "a**b", "a.__lock", "\udcff"], ids=ascii)
def test_a_path_that_orbax_would_misread_is_refused_also_through_a_link(tmp_path, model, folder):
    (tmp_path / folder).mkdir()
    (tmp_path / "link").symlink_to(folder)
    for name in (folder, "link"):
        assert not check_save(tmp_path / name / "model.orbax", model, None, tmp_path)


def test_fit_refuses_such_a_path_before_its_first_step(tmp_path, model):
    def loss(output, target):
        raise AssertionError("The run has begun.")

    trainer = ptn.Trainer(model, optax.sgd(0.1), loss=loss)
    with pytest.raises(ValueError, match="square brackets"):
        _ = trainer.fit((X, X[:, :2]), checkpoint=tmp_path / "lr=[0.1]" / "run.orbax")


def test_an_orbax_folder_loads_through_any_link_and_after_a_move(tmp_path, model):
    ptn.save(tmp_path / "run.orbax", model)
    (tmp_path / "latest").symlink_to("run.orbax")
    assert ptn.tree_equal(ptn.load(tmp_path / "latest", nn.Linear(3, 2)), model)
    moved = shutil.copytree(tmp_path / "run.orbax", tmp_path / "a[1]" / "run.orbax")
    assert ptn.tree_equal(ptn.load(moved, nn.Linear(3, 2)), model)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_files_that_macos_adds_are_passed_over(tmp_path, model, suffix):
    def add_notes():
        for each in list(tmp_path.rglob("[!.]*")):
            each.with_name(f"._{each.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X" + bytes(99))

    ptn.save(tmp_path / f"w{suffix}", model)
    add_notes()
    path = tmp_path / "w.orbax" if suffix == ".orbax" else tmp_path
    assert ptn.tree_equal(ptn.load(path, nn.Linear(3, 2)), model)
    assert check_save(tmp_path / f"w{suffix}", filled(model, 0), model, tmp_path)
    if suffix == ".safetensors":
        with pytest.raises(ptn.CheckpointError, match="macOS's notes"):
            _ = ptn.load(tmp_path / "._w.safetensors", model)


def failing_with(number):
    def fail(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(("call", "number"), [("chmod", errno.EPERM), ("fsync", errno.EINVAL)])
def test_a_disk_that_lacks_a_call_still_takes_a_file(tmp_path, monkeypatch, model, call, number):
    monkeypatch.setattr(os, call, failing_with(number))
    for seed in (0, 1):
        assert check_save(tmp_path / "model", filled(model, seed), model, tmp_path)


def test_a_flush_that_loses_data_keeps_the_old_file(tmp_path, monkeypatch, model):
    ptn.save(tmp_path / "model", model)
    monkeypatch.setattr(os, "fsync", failing_with(errno.EIO))
    with pytest.raises(OSError, match=r"Input/output error.*unchanged"):
        ptn.save(tmp_path / "model", filled(model, 0))
    assert ptn.tree_equal(ptn.load(tmp_path / "model", model), model)


def test_on_macos_the_drive_is_flushed_before_the_rename_and_after(tmp_path, monkeypatch, model):
    path, calls = tmp_path / "model", []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: calls.append((command, path.exists())))
    monkeypatch.setattr(sys, "platform", "darwin")
    ptn.save(path, model)
    assert calls == [(51, False), (51, True)]


def test_a_broken_link_is_named_with_its_target(tmp_path, model):
    index = tmp_path / "sharded" / "model.safetensors.index.json"
    for link, path in [
        ("w.safetensors", "w.safetensors"),
        ("w.orbax", "w.orbax"),
        ("runs", "runs/w.safetensors"),
        ("usual/model.safetensors", "usual"),
        ("other/w.safetensors", "other"),
        ("sharded/part.safetensors", "sharded"),
    ]:
        (tmp_path / link).parent.mkdir(exist_ok=True)
        (tmp_path / link).symlink_to("unmounted")
        if path == "sharded":
            index.write_text(json.dumps({"weight_map": {"bias": "part.safetensors"}}))
        with pytest.raises(FileNotFoundError, match=f"{link} is a broken link to unmounted"):
            _ = ptn.load(tmp_path / path, model)


def test_a_save_replaces_neither_a_looped_link_nor_a_pipe(tmp_path, model):
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("loop", "broken link"), ("pipe", "a pipe|not an ordinary file")]:
        for function in (ptn.save, ptn.load):
            with pytest.raises((OSError, ptn.CheckpointError), match=message):
                _ = function(tmp_path / name, model)
    assert (tmp_path / "loop").is_symlink() and (tmp_path / "pipe").is_fifo()


def header(text, size=None):
    return (size or len(text)).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("name", "start", "size"),
    [
        ("model", header(b"{", size=2**60), 0),
        ("model", header(b"{", size=99 * 10**6), 0),
        ("model", header(b"{", size=2**30), 2**30 + 8),
        ("model", header(b"{}"), 2**30),
        ("model", header(b'{"w":{"dtype":"U8","shape":[4e9],"data_offsets":[0,4000000000]}}'), 0),
        ("model", header(b'{"w":{"dtype":"U8","shape":[4000000000],"data_offsets":[0,0]}}'), 0),
        ("index.json", b'{"weight_map": ', 2**30),
        ("index.json", b"[" * 10**5, 0),
    ],
    ids=range(8),
)
def test_a_file_that_belies_its_header_is_refused_unread(tmp_path, model, name, start, size):
    with (tmp_path / name).open("wb") as file:
        file.write(start)
        file.truncate(max(size, len(start)))  # The rest is a hole, which takes no disk.
    tracemalloc.start()
    try:
        with pytest.raises(ptn.CheckpointError, match=name):
            _ = ptn.load(tmp_path / name, model)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_our_errors_survive_a_pickle(tmp_path, model):
    ptn.save(tmp_path / "model", model)
    (tmp_path / "text").write_text("This is no checkpoint.")
    for call in [
        lambda: ptn.load(tmp_path / "model", nn.Linear(5, 2, bias=False)),
        lambda: ptn.load(tmp_path / "text", model),
        lambda: ptn.load(tmp_path / "missing", model),
        lambda: ptn.save(tmp_path / "text" / "model", model),
    ]:
        with pytest.raises((ptn.CheckpointError, OSError)) as caught:
            _ = call()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert type(copy) is caught.type and str(copy) == str(caught.value)
