"""Looking inside a model: its blobs, their gradients, and what each layer costs.

A blob is a named value of one run: an input, a layer's output, or what `Module.record` was given.
A net is an `Inspection`, which holds the blobs of one run. Both words come from Caffe.

| file | job |
|---|---|
| `observer` | names each call of a layer, for both `inspect` and `summary` |
| `scopes` | marks a jaxpr's equations with their layers, for `export` |
| `net`, `views` | `inspect`, and the objects that it returns |
| `trace`, `recorder` | run the model and keep its blobs |
| `taps`, `patches` | take a blob's gradient; replace a blob's value |
| `rerun`, `nonfinite` | run recorded layers again; find where a NaN starts |
| `following` | hand each finished call to a function, for `compare` |
| `summarise`, `costs` | `summary`, and the objects that it returns |
| `flops`, `sizes` | count a jaxpr's FLOPs; count each module's parameters and bytes |
"""

from pytreenet.inspection.following import FinishedCall, follow_calls
from pytreenet.inspection.net import Inspection, as_net, inspect
from pytreenet.inspection.nonfinite import origin
from pytreenet.inspection.scopes import LayerScopes as LayerScopes
from pytreenet.inspection.summarise import summary
from pytreenet.inspection.trace import Globs, Outcome, gather

__all__ = [
    "FinishedCall",
    "Globs",
    "Inspection",
    "Outcome",
    "as_net",
    "follow_calls",
    "gather",
    "inspect",
    "origin",
    "summary",
]
