"""Finds the largest batch that fits a budget, from as few traces as it can."""

import math
from collections.abc import Callable

_MOST_TRIES = 10
_PRECISION = 0.01
_LARGEST_BATCH = 2**30  # Ops count rows in an int32.


def largest_batch(peak_at: Callable[[int], int], start: int, budget: int) -> int | None:
    """A batch that was seen to fit, within 1% of the largest; 0 if none does.

    The peak is nearly linear in the batch, so the secant method needs only a few tries. Returns
    None if the peak stops growing, as it does where the step runs on chunks of the batch.
    """
    peaks = {start: peak_at(start)}
    for tries_left in reversed(range(_MOST_TRIES + 1)):
        fits = max((batch for batch, peak in peaks.items() if peak <= budget), default=0)
        too_large = min((batch for batch in peaks if batch > fits), default=math.inf)
        step = max(1, int(_PRECISION * fits))
        if too_large == math.inf and (fits == _LARGEST_BATCH or not tries_left):
            return None
        if too_large - fits <= step or not tries_left:
            break
        guess = min(max(_crossing(peaks, budget), fits + step), too_large - 1, _LARGEST_BATCH)
        peak = peak_at(int(guess))
        # Chunks have set in, so the tries before say nothing of the slope from here on.
        peaks = {n: old for n, old in peaks.items() if n > guess or old <= peak or old > budget}
        peaks[int(guess)] = peak
    return fits


def _crossing(peaks: dict[int, int], budget: int) -> float:
    """Where the line through the two tries closest to the budget meets it."""
    near, *others = sorted(peaks, key=lambda batch: abs(peaks[batch] - budget))
    for other in others:
        if (slope := (peaks[other] - peaks[near]) / (other - near)) > 0:
            return near + (budget - peaks[near]) / slope
    if peaks[near] > budget:
        return min(peaks) * budget / peaks[near]
    return max(peaks) * min(budget / max(peaks[near], 1), 64)
