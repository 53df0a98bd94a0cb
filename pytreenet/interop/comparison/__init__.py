"""`compare`: a ported model beside its PyTorch original, layer by layer.

| file | job |
|---|---|
| `original` | runs the PyTorch module, keeps each layer's values, and leaves no trace |
| `arrays` | finds and pairs the arrays in two values, and measures how they differ |
| `running` | `compare`, which runs our model twice and makes a row for each call |
| `report` | the result: which layer departs first, why, and the table |
"""

from pytreenet.interop.comparison.running import compare

__all__ = ["compare"]
