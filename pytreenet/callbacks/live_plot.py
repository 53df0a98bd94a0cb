"""A figure of the history that a notebook redraws while the model trains."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from pytreenet._base import check_number, warn_user
from pytreenet.display import new_figure, png_of
from pytreenet.training import Callback, Run, figure_of

_PAUSE_PER_DRAWING = 10  # The pause after a drawing is at least this many times what that took.


class LivePlot(Callback):
    """Shows `history.plot()` in a notebook, and redraws that one figure as the run goes on.

    An ensemble is drawn as its median, in a band from its least member to its greatest. At least
    `seconds` pass between two drawings, and drawing takes at most a tenth of the run's time.
    """

    def __init__(self, seconds: float = 2.0) -> None:
        self.seconds = check_number(seconds, "seconds", 0)
        self._run: Run | None = None

    def on_start(self, run: Run) -> None:
        ipython = sys.modules.get("IPython")
        if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
            warn_user("LivePlot draws only in a notebook. Use history.plot() after the run.")
            return
        png_of(new_figure(1, 1), dpi=1)  # This fails before the first step if it cannot draw.
        self._run, self._time_of_next = run, 0.0
        from IPython.display import display

        # The figure takes its place now, or it would cut the progress bar's line in two.
        self._handle: Any = display({"text/plain": ""}, raw=True, display_id=True)

    def on_step(self, run: Run, step: int, values: Mapping[str, Any]) -> None:
        self._draw_if_due()

    def on_epoch_end(self, run: Run, values: Mapping[str, Any]) -> None:
        self._draw_if_due()

    def close(self) -> None:
        self._time_of_next = 0.0
        self._draw_if_due()
        self._run = self._handle = None

    def _draw_if_due(self) -> None:
        start = time.monotonic()
        if self._run is None or start < self._time_of_next or not self._run.history.step_losses:
            return
        from IPython.display import Image

        picture = png_of(figure_of(self._run.history, with_bands=True), dpi=160)
        image = Image(picture, retina=True, alt="The loss and the metrics so far")
        self._handle.update(image)
        now = time.monotonic()
        self._time_of_next = now + max(self.seconds, _PAUSE_PER_DRAWING * (now - start))

    def state_dict(self) -> dict[str, Any]:
        return {}
