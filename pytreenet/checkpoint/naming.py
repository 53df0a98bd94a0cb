"""From a file's names to a model's."""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from pytreenet._base import nearest
from pytreenet.core import old_names_by_new

# What `rename=` takes: a dict of prefixes, or a function of a name. A new name of None drops it.
Rename = Mapping[str, str | None] | Callable[[str], str | None] | None


def translate(file_names: Iterable[str], rename: Rename, within: str) -> dict[str, str]:
    """The model's name for each of the file's names that lies beneath `within` and is not dropped.

    >>> from pytreenet.checkpoint.naming import translate
    >>> translate(["model.fc.bias", "steps"], {"fc": "head"}, within="model")
    {'model.fc.bias': 'head.bias'}
    """
    inner = beneath(file_names, within)
    function = rename if callable(rename) else _prefix_renamer(rename or {}, list(inner.values()))
    old_names = old_names_by_new(inner, lambda old: function(inner[old]))
    return {old: new for new, old in old_names.items()}


def beneath(names: Iterable[str], path: str) -> dict[str, str]:
    """For each of the names that lie beneath `path`, the rest of the name."""
    return {name: _with_new_prefix(name, path, "") for name in names if _is_within(name, path)}


def _prefix_renamer(
    table: Mapping[str, str | None], names: list[str]
) -> Callable[[str], str | None]:
    """A function that replaces the longest prefix of a name that `table` has.

    A prefix is made of whole parts of a path, with or without its dot: "1" does not match "10".
    Each prefix must match one of `names`.
    """
    prefixes = {old.rstrip("."): new for old, new in table.items()}
    for old in prefixes:
        if not any(_is_within(name, old) for name in names):
            raise ValueError(f"rename's {old!r} matches no name in the file.{nearest(old, names)}")

    def renamed(name: str) -> str | None:
        matches = [old for old in prefixes if _is_within(name, old)]
        if not matches:
            return name
        old = max(matches, key=len)
        new = prefixes[old]
        return None if new is None else _with_new_prefix(name, old, new.rstrip("."))

    return renamed


def _is_within(name: str, path: str) -> bool:
    return not path or name == path or name.startswith(f"{path}.")


def _with_new_prefix(name: str, old: str, new: str) -> str:
    rest = name[len(old) + 1 :] if old else name  # A dict's key may itself start with a dot.
    return f"{new}.{rest}" if new and rest else new or rest


def paths_of(names: Mapping[str, str]) -> dict[str, str]:
    """`names`, the model's name for each of the file's arrays, with the modules' names added.

    A manifest names modules too, but `rename=` is only asked about arrays. So we take it that a
    module goes where its arrays go: while both names end alike, their parents correspond.

    >>> from pytreenet.checkpoint.naming import paths_of
    >>> paths_of({"old.fc.bias": "new.fc.bias"})
    {'old.fc.bias': 'new.fc.bias', 'old.fc': 'new.fc', 'old': 'new'}
    """
    paths = dict(names)
    for old, new in names.items():
        while old and new:
            old_parent, _, old_last = old.rpartition(".")
            new_parent, _, new_last = new.rpartition(".")
            if old_last != new_last:
                break
            paths.setdefault(old_parent, new_parent)
            old, new = old_parent, new_parent
    return paths


def within_whole_modules(
    fields: Iterable[str], array_names: Mapping[str, str | None], unfilled: Iterable[str]
) -> dict[str, str]:
    """The model's name for each of a file's `fields` that lies in a module that is taken whole.

    `array_names` has the model's name, or None, for each of the file's arrays. A module is taken
    whole if all of its arrays go to one module of the model under their old names, and none of that
    module's arrays is `unfilled`. A module with no array goes with the module around it.

    >>> from pytreenet.checkpoint.naming import within_whole_modules
    >>> arrays = {"body.fc.bias": "net.fc.bias", "head.bias": None}
    >>> within_whole_modules(["body.pool.stride", "classes"], arrays, unfilled=["head.bias"])
    {'body.pool.stride': 'net.pool.stride'}
    """
    # For the prefix of each of the file's modules, the prefixes that its arrays get in the model.
    new_prefixes = collections.defaultdict[str, set[str | None]](set)
    for old, new in array_names.items():
        for prefix in _prefixes(old):
            rest = old.removeprefix(prefix)
            if new is not None and f".{new}".endswith(f".{rest}"):
                new_prefixes[prefix].add(new.removesuffix(rest))
            else:
                new_prefixes[prefix].add(None)
    incomplete = {prefix for name in unfilled for prefix in _prefixes(name)}
    names = {}
    for field in fields:
        module = next((each for each in _prefixes(field) if each in new_prefixes), None)
        if module is not None and len(new_prefixes[module]) == 1:
            (new_prefix,) = new_prefixes[module]
            if new_prefix is not None and new_prefix not in incomplete:
                names[field] = new_prefix + field.removeprefix(module)
    return names


def _prefixes(name: str) -> list[str]:
    """The prefixes of the modules around a name, innermost first: "a.b.", "a." and "" for a.b.c."""
    ends = [position + 1 for position, character in enumerate(name) if character == "."]
    return [name[:end] for end in [*reversed(ends), 0]]


def prefix_hint(model_names: Collection[str], file_names: Collection[str]) -> str | None:
    """Advice to pass `rename=`, if adding or removing one prefix would make most names match.

    Each name without a partner votes for the changes of prefix that would give it one.

    >>> from pytreenet.checkpoint.naming import prefix_hint
    >>> prefix_hint(["fc.weight", "fc.bias"], ["module.fc.weight", "module.fc.bias"])
    "The names differ by a prefix. Pass rename={'module.': ''}."
    """
    missing, unexpected = set(model_names) - set(file_names), set(file_names) - set(model_names)
    votes = collections.Counter[tuple[str, str]]()  # by the old prefix and the new
    votes.update((prefix, "") for prefix in _extra_prefixes(unexpected, missing))
    votes.update(("", prefix) for prefix in _extra_prefixes(missing, unexpected))
    if not votes:
        return None
    (old, new), count = votes.most_common(1)[0]
    if 2 * count <= min(len(missing), len(unexpected)):
        return None
    return f"The names differ by a prefix. Pass rename={{{old!r}: {new!r}}}."


def _extra_prefixes(long_names: set[str], short_names: set[str]) -> Iterator[str]:
    """For each long name, each prefix whose removal would leave one of the short names."""
    for name in sorted(long_names):
        for prefix in reversed(_prefixes(name)):
            if prefix and name.removeprefix(prefix) in short_names:
                yield prefix
