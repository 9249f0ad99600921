"""Bandits to play: simulated, or made from a labelled table."""

from torchbandit.envs.base import Environment, Round
from torchbandit.envs.simulated import DriftingBandit, SwitchingBandit
from torchbandit.envs.tables import MushroomBandit, TableBandit

__all__ = ["DriftingBandit", "Environment", "MushroomBandit", "Round", "SwitchingBandit", "TableBandit"]
