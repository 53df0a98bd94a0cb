"""What users look at: the model tree, tables and figures. Nothing here runs a model."""

from typing import Any

from pytreenet.display.plots import Index, plot_filters, plot_gradients, plot_history, plot_maps
from pytreenet.display.tables import Table, blob_table, number_text

__all__ = [
    "Index",
    "Table",
    "blob_table",
    "model_page",
    "model_tree",
    "number_text",
    "plot_filters",
    "plot_gradients",
    "plot_history",
    "plot_maps",
]


def model_page(model: Any) -> str:
    """The model as a foldable tree in HTML. treescope is imported on first use."""
    from pytreenet.display import tree

    return tree.page(model)


def model_tree(model: Any, access: str | None) -> Any:
    """The same tree, as a part of what treescope itself is drawing."""
    from pytreenet.display import tree

    return tree.tree(model, access)
