"""Metrics whose result is that of a whole data set, however it is cut into batches.

| file | job |
|---|---|
| `metric` | the base class, and a metric's name |
| `summaries` | how a stock metric gets from batches to a result, alone or in `Trainer` |
| `reading` | where a classifier's classes are, and which examples count |
| `decisions` | from scores to the class that the model picks |
| `classification`, `auroc`, `perplexity`, `regression` | the stock metrics |

The names that are imported here but are not in `__all__` are for `Trainer`.
"""

from pytreenet.metrics.auroc import AUROC
from pytreenet.metrics.classification import F1, Accuracy, ConfusionMatrix, Precision, Recall
from pytreenet.metrics.metric import Metric
from pytreenet.metrics.metric import name_of as name_of
from pytreenet.metrics.perplexity import Perplexity
from pytreenet.metrics.regression import MAE, R2, RMSE
from pytreenet.metrics.summaries import Collected as Collected
from pytreenet.metrics.summaries import Summed as Summed
from pytreenet.metrics.summaries import merged as merged
from pytreenet.metrics.summaries import require_room as require_room
from pytreenet.metrics.summaries import result_of as result_of
from pytreenet.metrics.summaries import summary_of as summary_of

__all__ = [
    "AUROC",
    "F1",
    "MAE",
    "R2",
    "RMSE",
    "Accuracy",
    "ConfusionMatrix",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
]
