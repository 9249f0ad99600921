"""From scores `[..., A]` to choices and their probabilities. A mask is boolean, and `True` means available."""

import math

import torch
from torch import Tensor

from torchbandit.functional.noise import Noise

_CELLS = 192


def _lots(scores: Tensor, noise: Noise) -> Tensor:
    """Draw a uniform number for each score, laid out with the replicas last like the scores themselves."""
    return noise.uniform((scores.shape[-1], *scores.shape[:-1])).movedim(0, -1)


def leaders(scores: Tensor, mask: Tensor) -> Tensor:
    """Mark the available arms with the highest score. A NaN score marks them all, so one is always marked."""
    scores = torch.where(mask, scores, -math.inf)
    return mask & ~(scores < scores.amax(-1, keepdim=True))


def best(scores: Tensor, mask: Tensor, noise: Noise) -> Tensor:
    """Return the best available arm `[...]`, breaking ties at random."""
    return (_lots(scores, noise) * leaders(scores, mask)).argmax(-1)


def best_few(scores: Tensor, mask: Tensor, count: int, noise: Noise) -> Tensor:
    """Return the `count` best available arms `[..., count]`, best first, breaking ties at random."""
    shuffled = _lots(scores, noise).argsort(-1, descending=True)
    scores = torch.where(mask, scores.nan_to_num(), -math.inf).gather(-1, shuffled)
    return shuffled.gather(-1, scores.argsort(dim=-1, descending=True, stable=True)[..., :count])


def even_split(marked: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the uniform distribution over the `marked` arms."""
    return marked.to(dtype) / marked.sum(-1, keepdim=True)


def chance_of_largest(mean: Tensor, deviation: Tensor, mask: Tensor, floored: bool) -> Tensor:
    """Return the chance that each of some independent Gaussians is the largest, to about 1e-3.

    If `floored`, each draw is raised to its mean. The largest value's distribution function is exact at the edge of
    every cell, and each cell's mass is shared by how much each arm's log distribution function rises across it.
    The cells widen geometrically, which resolves narrow and wide arms together. The cost is linear in the arms.
    """
    mean, deviation = torch.where(mask, mean.double(), -math.inf), deviation.double()
    least = mean if floored else mean - 5 * deviation
    low = least.amax(-1, keepdim=True)
    reach = (mean + 7 * deviation - low).clamp(min=0)
    widest = reach.amax(-1, keepdim=True).clamp(min=1e-300)
    narrowest = torch.where(reach > 0, deviation, widest).amin(-1, keepdim=True).clamp(1e-12 * widest, widest)
    even = torch.linspace(0, 1, _CELLS + 1, dtype=mean.dtype, device=mean.device) * torch.asinh(widest / narrowest)
    z = ((narrowest * even.sinh()).unsqueeze(-1) + (low - mean).unsqueeze(-2)) / deviation.unsqueeze(-2)
    # Every z is at least -5, where erfc has all the precision needed. A point mass at `low` gives 0 / 0.
    log_below = torch.log1p(-0.5 * torch.erfc(z.nan_to_num(math.inf) * 0.5**0.5))
    rises, log_all_below = log_below.diff(dim=-2), log_below.sum(-1)
    density = log_all_below.exp().diff() / rises.sum(-1).clamp(min=1e-300)
    at_low = log_all_below[..., :1].exp() * even_split(least == low, mean.dtype)
    chances = at_low + (density.unsqueeze(-1) * rises).sum(-2)
    return chances / chances.sum(-1, keepdim=True)
