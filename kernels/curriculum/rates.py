"""A drifting rate for every sample, learned from its own counts and from those of similar samples.

    rate of sample i ~ Beta(strength * prior_i + decayed hits_i, strength * (1 - prior_i) + decayed misses_i)
    prior_i = sigmoid(its features times their coefficients)

The coefficients, each feature's penalty, the strength and the drift are fitted to predict every recent group from what
was known of its sample just before. So choosing samples by these posteriors does not bias them, and a sample that is
seen often does not count often for its neighbours.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from filterloop.kernels.arrays import Floats, Ints
from filterloop.kernels.curriculum.evidence import Feature

_RECENT_GROUPS = 4096
_MOST_FEATURES = 16
_FIRST_STRENGTH, _FIRST_DRIFT = 1.0, 0.005
_STRENGTH_LEEWAY, _DRIFT_LEEWAY = 1.0, 1.5
"""These are the standard deviations of the priors on log strength and log drift."""
_MEAN_PENALTY = 0.25
_LARGEST_MOVE = 3.0
_LARGEST_LOGIT = 9.0
_TRIALS_IN_A_PRIOR = 0.25
"""A group counts for its neighbours as long as this many trials would for its own sample."""

_GROUP = np.dtype(
    [("row", np.int64)] + [(name, np.float64) for name in ("step", "hits", "misses", "old_hits", "old_misses", "age")]
)


class Rates:
    def __init__(self, features: Sequence[Feature], samples: int) -> None:
        self.strength, self.drift = _FIRST_STRENGTH, _FIRST_DRIFT
        self._features = [Feature(np.zeros(samples, np.int8), np.ones((1, 1), np.float32)), *features]
        self._owners = np.repeat(np.arange(len(self._features)), [feature.basis.shape[1] for feature in self._features])
        self._coefficients = np.zeros(len(self._owners))
        self._penalties = np.array([_MEAN_PENALTY, *[1.0] * len(features)])
        self._priors = np.full(samples, 0.5)
        self.forget_counts()

    def forget_counts(self) -> None:
        self._hits, self._misses, self._seen_at = np.zeros((3, len(self._priors)))
        self._recent: NDArray[np.void] = np.empty(0, _GROUP)

    def observe(self, rows: Ints, steps: Ints, hits: Floats, misses: Floats) -> None:
        """Add the counts of groups, which must be in the order of their steps."""
        tried = hits + misses > 0
        rows, steps, hits, misses = rows[tried], steps[tried], hits[tried], misses[tried]
        old_hits, old_misses, ages = np.empty((3, len(rows)))
        for turn in _turns(rows):
            at, now = rows[turn], steps[turn]
            had_hits, had_misses, age = self._hits[at], self._misses[at], now - self._seen_at[at]
            old_hits[turn], old_misses[turn], ages[turn] = had_hits, had_misses, age
            decay = decay_factor(had_hits + had_misses, self.drift * age)
            self._hits[at], self._misses[at] = decay * had_hits + hits[turn], decay * had_misses + misses[turn]
            self._seen_at[at] = now
        latest = [values[-_RECENT_GROUPS:] for values in (rows, steps, hits, misses, old_hits, old_misses, ages)]
        self._recent = np.concatenate([self._recent, np.rec.fromarrays(latest, _GROUP)])[-_RECENT_GROUPS:]

    def shapes(self, rows: Ints | slice, step: int) -> tuple[Floats, Floats]:
        change = self.drift * (step - self._seen_at[rows])
        return _shapes(self._priors[rows], self.strength, self._hits[rows], self._misses[rows], change)

    def fit(self, iterations: int) -> None:
        if not len(self._recent):
            return
        columns = [feature.basis[feature.codes[self._recent["row"]]] for feature in self._features]
        chosen = self._most_predictive(columns)
        design, is_used = np.hstack([columns[number] for number in chosen]), np.isin(self._owners, chosen)
        self._coefficients[~is_used] = 0
        for _ in range(iterations):
            weights = decay_factor(_TRIALS_IN_A_PRIOR, self.drift * (self._recent["step"][-1] - self._recent["step"]))
            self._fit_coefficients(design, is_used, weights)
            self._fit_strength_and_drift(_prior_mean(design @ self._coefficients[is_used].astype(np.float32)), weights)
        logits = np.zeros(len(self._priors))
        for number in chosen:
            feature = self._features[number]
            logits += (feature.basis @ self._coefficients[self._owners == number].astype(np.float32))[feature.codes]
        self._priors = _prior_mean(logits)

    def influences(self) -> Floats:
        """Return the standard deviation of each feature's effect over the samples, in logits."""
        effects = (feature.basis @ self._coefficients[self._owners == n] for n, feature in enumerate(self._features))
        return np.array([effect[feature.codes].std() for effect, feature in zip(effects, self._features, strict=True)])[
            1:
        ]

    def _most_predictive(self, columns: list[NDArray[np.float32]]) -> list[int]:
        """Return the intercept, and the features that covary most with the recent groups' rates.

        Every feature has a total variance of 1, so by chance alone they would all do equally well.
        """
        rates = self._recent["hits"] / (self._recent["hits"] + self._recent["misses"])
        covariances = np.array([np.linalg.norm((rates - rates.mean()) @ own) for own in columns[1:]])
        return [0, *sorted(1 + np.argsort(-covariances, kind="stable")[:_MOST_FEATURES])]

    def _before_each_group(self, priors: Floats, strength: float, drift: float) -> tuple[Floats, Floats]:
        groups = self._recent
        return _shapes(priors, strength, groups["old_hits"], groups["old_misses"], drift * groups["age"])

    def _fit_coefficients(self, design: NDArray[np.float32], is_used: NDArray[np.bool_], weights: Floats) -> None:
        """Take one step of Fisher scoring, then make MacKay's update of each feature's penalty.

        That climbs the marginal likelihood, which is the product of the chances that the model gave each group before
        it saw it. A feature that has not helped to predict gets a high penalty, and so coefficients near zero.
        """
        coefficients, owners = self._coefficients[is_used], self._owners[is_used]
        priors = _prior_mean(design @ coefficients.astype(np.float32))
        shapes = self._before_each_group(priors, self.strength, self.drift)
        slope, information = slope_and_information(*shapes, self._recent["hits"], self._recent["misses"])
        per_logit, penalties = self.strength * priors * (1 - priors), self._penalties[owners]
        scaled = design * (np.sqrt(weights * information) * per_logit).astype(np.float32)[:, None]
        covariance = np.linalg.inv(scaled.T @ scaled + np.diag(penalties))
        move = covariance @ ((weights * slope * per_logit).astype(np.float32) @ design - penalties * coefficients)
        self._coefficients[is_used] += move / max(1, np.abs(design @ move.astype(np.float32)).max() / _LARGEST_MOVE)
        determined = np.bincount(owners, 1 - penalties * covariance.diagonal(), len(self._features))
        self._penalties[1:] = ((determined + 1) / (np.bincount(self._owners, self._coefficients**2) + 0.5))[1:]

    def _fit_strength_and_drift(self, priors: Floats, weights: Floats) -> None:
        def objective(strength: float, drift: float) -> float:
            shapes = self._before_each_group(priors, strength, drift)
            strays = np.log([strength / _FIRST_STRENGTH, drift / _FIRST_DRIFT]) / [_STRENGTH_LEEWAY, _DRIFT_LEEWAY]
            fit = weights @ log_likelihood(*shapes, self._recent["hits"], self._recent["misses"])
            return float(fit - strays @ strays / 2)

        self.strength = _newton_step(lambda strength: objective(strength, self.drift), self.strength)
        self.drift = _newton_step(lambda drift: objective(self.strength, drift), self.drift)


def decay_factor(trials: Floats | float, change: Floats) -> Floats:
    """Return the factor by which counts decay once the rate has drifted.

    A drift adds to the variance, which goes as 1 / trials. So no amount of old evidence is worth more than 1 / change
    new trials, and decaying twice equals decaying once by the sum.
    """
    return 1 / (1 + trials * change)


def chance_of_only_hits(a: Floats, b: Floats, trials: int) -> Floats:
    chance = np.ones_like(a)
    for done in range(trials):
        chance *= (a + done) / (a + b + done)
    return chance


def log_likelihood(a: Floats, b: Floats, hits: Floats, misses: Floats) -> Floats:
    """Return the log-likelihood under Beta(a, b) of one sequence with these counts, which need not be integers."""
    return _log_beta(a + hits, b + misses) - _log_beta(a, b)


def slope_and_information(a: Floats, b: Floats, hits: Floats, misses: Floats) -> tuple[Floats, Floats]:
    """Return the slope of `log_likelihood` as weight moves from b to a, and the curvature that the variance implies."""
    slope = _digamma(a + hits) - _digamma(a) - _digamma(b + misses) + _digamma(b)
    trials = hits + misses
    return slope, trials * (a + b + 1) / (a * b * (a + b + trials))


# These two run in the trainer, whose interpreter may be vLLM's and have no SciPy. Each is Stirling's series at x + 3.
def _log_beta(a: Floats, b: Floats) -> Floats:
    def log_gamma(x: Floats) -> Floats:
        far = x + 3
        series = (far - 0.5) * np.log(far) - far + 1 / (12 * far) - 1 / (360 * far * far * far) + np.log(2 * np.pi) / 2
        return np.asarray(series - np.log(x * (x + 1) * (x + 2)))

    return log_gamma(a) + log_gamma(b) - log_gamma(a + b)


def _digamma(x: Floats) -> Floats:
    far, square = x + 3, (x + 3) ** 2
    return np.log(far) - 1 / (2 * far) - 1 / (12 * square) + 1 / (120 * square**2) - 1 / x - 1 / (x + 1) - 1 / (x + 2)


def _prior_mean(logits: NDArray[np.floating]) -> Floats:
    return np.asarray(1 / (1 + np.exp(-np.clip(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT).astype(np.float64))))


def _shapes(priors: Floats, strength: float, hits: Floats, misses: Floats, change: Floats) -> tuple[Floats, Floats]:
    decay = decay_factor(hits + misses, change)
    return strength * priors + decay * hits, strength * (1 - priors) + decay * misses


def _newton_step(objective: Callable[[float], float], value: float) -> float:
    """Take one step of Newton's method on the logarithm of a positive value, by a factor of e at most."""
    width = 0.2
    below, here, above = (objective(value * np.exp(move)) for move in (-width, 0, width))
    slope, bend = (above - below) / (2 * width), (2 * here - above - below) / width**2
    return float(value * np.exp(slope / max(bend, abs(slope), 1e-12)))


def _turns(rows: Ints) -> list[Ints]:
    """Return the positions of each row's first appearance, then those of its second, and so on."""
    # Sorting values that hold the position is several times as fast as a stable argsort.
    places = np.arange(len(rows))
    in_order, by_row = np.divmod(np.sort(rows * len(rows) + places), max(1, len(rows)))
    appearance = places - np.maximum.accumulate(places * (np.diff(in_order, prepend=-1) != 0))
    by_appearance = np.sort(appearance * len(rows) + by_row) % max(1, len(rows))
    return np.split(by_appearance, np.cumsum(np.bincount(appearance))[:-1])
