"""95% confidence intervals that hold up on small samples."""

import math

_Z = 1.959964


def proportion(hits: int, count: int) -> tuple[float, float]:
    """Wilson's interval."""
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def paired_difference(fixed: int, broke: int, count: int) -> tuple[float, float]:
    """Bonett and Price's interval for the change in accuracy, from the images on which two models disagree."""
    up, down = (fixed + 1) / (count + 2), (broke + 1) / (count + 2)
    half = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return max(-1.0, up - down - half), min(1.0, up - down + half)
