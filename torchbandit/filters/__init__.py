"""How the belief about each arm's weights is held."""

from torchbandit.filters.adaptive import AdaptiveFilter
from torchbandit.filters.base import Filter
from torchbandit.filters.gaussian import LaplaceFilter, MomentFilter
from torchbandit.filters.particle import ParticleFilter
from torchbandit.filters.posterior import Posterior

__all__ = ["AdaptiveFilter", "Filter", "LaplaceFilter", "MomentFilter", "ParticleFilter", "Posterior"]
