import numpy as np
import pytest

from filterloop.kernels.rl.allocation import subset_factors


@pytest.mark.parametrize("count", [2, 4, 8])
def test_a_subset_stands_for_its_whole_group(count):
    advantages, rng = np.array([2.0, 0.1, 0.4, 0, -0.5, -0.5, -1.5]), np.random.default_rng(0)
    factors = np.array([subset_factors(advantages, count, rng) for _ in range(4000)])
    assert factors.mean(0) == pytest.approx(1, abs=4 * factors.std(0).max() / 4000**0.5 + 1e-12)
    for side in (advantages > 0, advantages < 0):
        assert np.count_nonzero(factors[:, side], 1).max() == min(count // 2, 3)
        assert factors[:, side] @ advantages[side] == pytest.approx(advantages[side].sum())
    assert (factors[:, 3] == 1).all()
