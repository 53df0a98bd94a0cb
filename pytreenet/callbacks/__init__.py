"""What `Trainer.fit` takes as `callbacks=`. Subclass `Callback` to write your own."""

from pytreenet.callbacks.best import EarlyStopping, SaveBest
from pytreenet.callbacks.csv_logger import CSVLogger
from pytreenet.callbacks.live_plot import LivePlot
from pytreenet.callbacks.plateau import ReduceLROnPlateau
from pytreenet.callbacks.tensorboard import TensorBoard
from pytreenet.training import Callback, Run

__all__ = [
    "CSVLogger",
    "Callback",
    "EarlyStopping",
    "LivePlot",
    "ReduceLROnPlateau",
    "Run",
    "SaveBest",
    "TensorBoard",
]
