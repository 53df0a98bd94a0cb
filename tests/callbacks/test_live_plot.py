"""The figure of a history with bands. tests/notebooks runs `LivePlot` itself, in a real kernel."""

import numpy as np

import pytreenet as ptn
from pytreenet.training import figure_of


def test_the_line_is_the_median_and_a_member_that_diverges_does_not_set_the_scale():
    history = ptn.History()
    history["loss"] = [np.array([4, 5, 1e30]), np.array([1, 3, np.nan])]
    (panel,) = figure_of(history, with_bands=True).axes
    assert panel.lines[0].get_ydata().tolist() == [5, 2]
    assert set(panel.collections[0].get_paths()[0].vertices[:, 1]) == {1, 3, 4, 1e30}
    np.testing.assert_allclose(panel.get_ylim(), (0.9, 5.5))
