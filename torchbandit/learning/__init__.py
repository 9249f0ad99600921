"""Learning through the filter: its encoder, and its drift and prior."""

from torchbandit.learning.neural import neural_agent
from torchbandit.learning.online import OnlineLearner

__all__ = ["OnlineLearner", "neural_agent"]
