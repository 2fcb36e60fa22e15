"""pass@k. It is apart from the other statistics because the trainer needs it, and its interpreter may lack SciPy."""

from collections.abc import Sequence
from math import comb
from statistics import fmean

_SOLVED = 1 - 1e-9


def pass_at_k(rollouts: int, solved: int, k: int) -> float:
    """Return the unbiased chance that k of the rollouts, drawn without replacement, include a solved one."""
    return 1 - comb(rollouts - solved, k) / comb(rollouts, k)


def pass_rates(scores_by_sample: Sequence[Sequence[float | None]]) -> dict[str, float]:
    """Return pass@k for the powers of two and for all rollouts. An ungraded rollout counts as not solved."""
    counts = [(len(scores), sum((score or 0) >= _SOLVED for score in scores)) for scores in scores_by_sample]
    fewest = min(rollouts for rollouts, _ in counts)
    sizes = sorted({fewest, *(2**power for power in range(fewest.bit_length()))})
    return {f"pass@{k}": fmean(pass_at_k(rollouts, solved, k) for rollouts, solved in counts) for k in sizes}
