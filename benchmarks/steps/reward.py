"""No advantage is zero, so nothing can be skipped."""


def alternating(completions: list[str], **columns: object) -> list[float]:
    return [float(index % 2) for index in range(len(completions))]
