"""verl's ways of cutting a prompt."""


def cut_out(length: int, limit: int, side: str) -> range:
    """The places that go, so that at most `limit` tokens stay."""
    excess = max(0, length - limit)
    start = {"left": 0, "middle": limit // 2, "right": limit}[side]
    return range(start, start + excess)
