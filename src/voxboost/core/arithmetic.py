"""Integer helpers for sizes and blocking."""


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def even_block(total: int, limit: int, multiple: int = 1) -> int:
    """The size that cuts `total` into the fewest blocks of about `limit` at most, as evenly as it can."""
    return round_up(ceil_div(total, ceil_div(total, max(limit, 1))), multiple)
