"""From a file's names to a model's."""

import collections
from collections.abc import Callable, Iterable, Mapping

from pytreenet._base import nearest
from pytreenet.core import old_names_by_new

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None


def is_within(name: str, path: str) -> bool:
    return not path or name == path or name.startswith(f"{path}.")


def translate(stored: Iterable[str], rename: Rename, within: str) -> dict[str, str]:
    """The model's name for each stored name that lies beneath `within` and is not dropped."""
    inner = {name: _moved(name, within, "") for name in stored if is_within(name, within)}
    function = rename if callable(rename) else _by_prefix(rename or {}, [*inner.values()])
    old_names = old_names_by_new(inner, lambda old: function(inner[old]))
    return {old: new for new, old in old_names.items()}


def _by_prefix(table: Mapping[str, str | None], names: list[str]) -> Callable[[str], str | None]:
    """Prefixes are whole parts of a path, with or without the dot: "1" does not match "10"."""
    prefixes = {old.rstrip("."): new for old, new in table.items()}
    for old in prefixes:
        if not any(is_within(name, old) for name in names):
            raise ValueError(f"rename's {old!r} matches no name in the file.{nearest(old, names)}")

    def renamed(name: str) -> str | None:
        old = max((old for old in prefixes if is_within(name, old)), key=len, default=None)
        if old is None:
            return name
        new = prefixes[old]
        return None if new is None else _moved(name, old, new.rstrip("."))

    return renamed


def _moved(name: str, old: str, new: str) -> str:
    return ".".join(filter(None, [new, name.removeprefix(old).removeprefix(".")]))


def paths_of(names: Mapping[str, str]) -> dict[str, str]:
    """The model's path for each stored array and module, judging a module by its arrays."""
    paths = dict(names)
    for old, new in names.items():
        while old and new and old.rpartition(".")[2] == new.rpartition(".")[2]:
            old, new = old.rpartition(".")[0], new.rpartition(".")[0]
            paths.setdefault(old, new)
    return paths


def prefix_hint(entries: Iterable[str], shapes: Iterable[str]) -> str | None:
    """The `rename=` that would mend most names, if they differ only by a prefix."""
    missing, unexpected = set(entries) - set(shapes), set(shapes) - set(entries)
    votes = collections.Counter[tuple[str, str]]()
    for names, others, strip in ((unexpected, missing, True), (missing, unexpected, False)):
        for name in sorted(names):
            for cut in (i + 1 for i, character in enumerate(name) if character == "."):
                if name[cut:] in others:
                    votes[(name[:cut], "") if strip else ("", name[:cut])] += 1
    for (old, new), count in votes.most_common(1):
        if 2 * count > min(len(missing), len(unexpected)):
            return f"The names differ by a prefix. Pass rename={{{old!r}: {new!r}}}."
    return None
