"""Users' tables as tensors: labelled rows to play as a bandit, and logs of past decisions."""

from torchbandit.data.cells import text_cell
from torchbandit.data.encoding import FeatureEncoding
from torchbandit.data.labelled import LabelledTable, load_labelled
from torchbandit.data.log import Log, load_log
from torchbandit.data.table import read_table

__all__ = ["FeatureEncoding", "LabelledTable", "Log", "load_labelled", "load_log", "read_table", "text_cell"]
