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
    inner = {
        name: _with_new_prefix(name, within, "") for name in file_names if _is_within(name, within)
    }
    function = rename if callable(rename) else _prefix_renamer(rename or {}, list(inner.values()))
    old_names = old_names_by_new(inner, lambda old: function(inner[old]))
    return {old: new for new, old in old_names.items()}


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
    rest = name.removeprefix(old).removeprefix(".")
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
        for position, character in enumerate(name):
            if character == "." and name[position + 1 :] in short_names:
                yield name[: position + 1]
