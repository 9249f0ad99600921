"""Learning through the filter: its encoder, and its drift and prior. Only `learning.posterior` loads Pyro."""

from torchbandit.learning.fitting import Fit, fit
from torchbandit.learning.neural import neural_agent
from torchbandit.learning.online import OnlineLearner

__all__ = ["Fit", "OnlineLearner", "fit", "neural_agent"]
