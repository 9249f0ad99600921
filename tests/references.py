"""Slow, plain versions of the maths, in NumPy and SciPy, which share no code with the library."""

import numpy as np
from scipy import optimize, special

LOG_CDF = {"logistic": special.log_expit, "probit": special.log_ndtr}


def tilted_moments(log_likelihood, m, v):
    """Return the log evidence, mean and variance of `N(m, v)` times a likelihood, on a dense grid."""
    z = np.linspace(-14, 14, 20_001)
    a = m + v**0.5 * z
    terms = log_likelihood(a) - 0.5 * z * z
    shares = special.softmax(terms)
    mean = shares @ a
    return special.logsumexp(terms) - special.logsumexp(-0.5 * z * z), mean, shares @ (a - mean) ** 2


def mode(slope, m, v):
    """Return the mode of `N(m, v)` times a log-concave likelihood with this `slope`."""
    reach = v * abs(slope(m)) + 1
    return optimize.brentq(lambda a: m + v * slope(a) - a, m - reach, m + reach, xtol=1e-14, maxiter=500)


def softmax_moments(m, V, category):
    """Return the log evidence, mean and covariance of three Gaussian activations after a categorical reward."""
    z = np.stack(np.meshgrid(*[np.linspace(-7, 7, 57)] * 3)).reshape(3, -1)
    a, log_prior = m[:, None] + np.linalg.cholesky(V) @ z, -0.5 * (z * z).sum(0)
    terms = special.log_softmax(a, 0)[category] + log_prior
    shares = special.softmax(terms)
    return special.logsumexp(terms) - special.logsumexp(log_prior), a @ shares, np.cov(a, aweights=shares, bias=True)
