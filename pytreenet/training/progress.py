"""The progress bar."""

import importlib.util
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


class Progress:
    """One bar for the whole run. With `show=None` it appears in terminals and notebooks only."""

    def __init__(self, show: bool | None, epochs: int, steps_per_epoch: int | None) -> None:
        notebook = "ipykernel" in sys.modules
        self.epochs, self.bar = epochs, None
        if show or (show is None and (notebook or (sys.stderr and sys.stderr.isatty()))):
            widgets = notebook and importlib.util.find_spec("ipywidgets")
            tqdm: Any = importlib.import_module("tqdm.auto" if widgets else "tqdm").tqdm
            total = None if steps_per_epoch is None else epochs * steps_per_epoch
            self.bar = tqdm(total=total, unit="step", file=sys.stdout if notebook else None)
        self.shown: dict[str, str] = {}

    def show(self, epoch: int, steps: int, values: Mapping[str, Any]) -> None:
        if self.bar is not None:
            self.shown.update((name, _brief(value)) for name, value in values.items())
            self.bar.set_description(f"epoch {epoch + 1}/{self.epochs}", refresh=False)
            self.bar.set_postfix(self.shown, refresh=False)
            self.bar.update(steps - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def _brief(value: Any) -> str:
    """For an ensemble, the range over its members."""
    low, high = (f"{float(end(value)):.4g}" for end in (np.min, np.max))
    return low if low == high else f"{low}..{high}"
