"""Looking inside a model: its blobs, their gradients, and what each layer costs."""

from pytreenet.inspection.net import Inspection, as_net, inspect
from pytreenet.inspection.nonfinite import origin
from pytreenet.inspection.summarise import summary
from pytreenet.inspection.trace import Globs, Outcome, gather

__all__ = ["Globs", "Inspection", "Outcome", "as_net", "gather", "inspect", "origin", "summary"]
