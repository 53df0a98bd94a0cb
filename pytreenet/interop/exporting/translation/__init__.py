"""From a jaxpr to ONNX's operators.

| file | job |
|---|---|
| `graph` | collects nodes and weights, and computes free sizes inside the file |
| `interpreter` | walks a jaxpr, and finds each primitive's rule |
| `elementwise`, `formulas` | arithmetic; the functions that ONNX lacks |
| `moves`, `reductions` | reshapes, slices and pads; sums and sorts |
| `products`, `pools` | matrix products and convolutions; windows |
| `indexing`, `control` | gathers and scatters; calls, branches and loops |

To support one more primitive, add a `@rule` to its family. If other primitives can express it,
write it in JAX under `@composite`.
"""

# Importing a family registers its rules.
from pytreenet.interop.exporting.translation import (  # noqa: F401
    control,
    elementwise,
    formulas,
    indexing,
    moves,
    pools,
    products,
    reductions,
)
from pytreenet.interop.exporting.translation.graph import Body, Graph, Value, computed_in
from pytreenet.interop.exporting.translation.interpreter import translate

__all__ = ["Body", "Graph", "Value", "computed_in", "translate"]
