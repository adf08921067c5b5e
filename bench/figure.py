"""A measured number, and the target that it is held to."""

import math
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    at_most: float | None = None
    at_least: float | None = None
    below: float | None = None

    @property
    def is_missed(self) -> bool:
        return (
            math.isnan(self.value)
            or (self.at_most is not None and self.value > self.at_most)
            or (self.at_least is not None and self.value < self.at_least)
            or (self.below is not None and self.value >= self.below)
        )

    @property
    def is_shown(self) -> bool:
        return self.is_missed or not isinstance(self, Check)

    @property
    def target(self) -> str:
        if self.below is not None:
            return f"< {spell(self.below)}"
        if self.at_least is not None:
            return f"≥ {spell(self.at_least)}"
        return "" if self.at_most is None else f"≤ {spell(self.at_most)}"


class Check(Figure):
    """Only shows that the run was sound, so it is in a table only when it is missed."""


Figures = Iterator[Figure]


def spell(number: float) -> str:
    if math.isnan(number):
        return "not measured"
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
