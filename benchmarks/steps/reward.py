"""No advantage is zero, so nothing can be skipped."""

import time


def alternating(completions: list[str], seconds: float = 0, **columns: object) -> list[float]:
    time.sleep(seconds)
    return [float(index % 2) for index in range(len(completions))]
