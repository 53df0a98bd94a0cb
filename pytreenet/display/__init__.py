"""What users look at: the model tree, tables and figures. Nothing here runs a model.

| file | job |
|---|---|
| `outline`, `tree` | choose the lines of a model's tree; draw them with treescope |
| `tables` | tables as text and as HTML |
| `charts` | line plots of a history and of a net's gradients |
| `images` | pictures of feature maps and of filters |
| `confusion` | the picture of a confusion matrix |
| `figures` | what all plots share |
| `protocols` | what this package reads of a blob and of a layer |
"""

from typing import Any

from pytreenet.core import Node
from pytreenet.display.charts import plot_gradients, plot_history
from pytreenet.display.confusion import plot_confusion
from pytreenet.display.figures import new_figure, png_of
from pytreenet.display.images import Index, plot_filters, plot_maps
from pytreenet.display.tables import Table, blob_table, number_text

__all__ = [
    "Index",
    "Table",
    "blob_table",
    "model_page",
    "model_tree",
    "new_figure",
    "number_text",
    "plot_confusion",
    "plot_filters",
    "plot_gradients",
    "plot_history",
    "plot_maps",
    "png_of",
]


def model_page(model: Node) -> str:
    """The model as a foldable tree in HTML. treescope is imported on first use."""
    from pytreenet.display import tree

    return tree.draw_page(model)


def model_tree(model: Node, access: str | None) -> Any:
    """The same tree, as a part of a larger value that treescope itself is drawing.

    `access` is the Python code that reaches the model from that value, or None if it is unknown.
    """
    from pytreenet.display import tree

    return tree.draw_tree(model, access)
