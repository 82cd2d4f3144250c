"""The one place where seconds become frames."""

import math
from fractions import Fraction

from audiolm_jax.errors import UserError


def shared_rate(*rates: Fraction) -> Fraction:
    """Steps a second of the finest grid on which every stream has whole frames."""
    slowest = min(rates)
    if any((rate / slowest).denominator != 1 for rate in rates):
        listed = " and ".join(f"{float(rate):g} Hz" for rate in rates)
        raise UserError(f"The tokenizers' rates, {listed}, must stand in a whole ratio. Choose another pair.")
    return slowest


def _exact(seconds: float | Fraction) -> Fraction:
    """The time that the user meant: 0.56 s is 14 frames of 40 ms, whichever way the float was rounded."""
    return Fraction(seconds).limit_denominator(10**7)


def frames_within(seconds: float | Fraction, rate: Fraction | int) -> int:
    return math.floor(_exact(seconds) * rate)


def frames_covering(seconds: float | Fraction, rate: Fraction | int) -> int:
    return math.ceil(_exact(seconds) * rate)


def convert(frames: int, source_rate: Fraction | int, target_rate: Fraction | int) -> int:
    """The same span at another rate, to the nearest frame."""
    return round(Fraction(frames) * target_rate / source_rate)
