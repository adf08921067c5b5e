"""Holds what arrived against what the devices gave."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bench.figure import Check, Figures
from tests.rig.registers import Row

# In a row that came value by value: this one did not come.
ABSENT = -(2**31)


@dataclass(frozen=True)
class Audit:
    """In readings. A row with one wrong value is wrong as a whole, and its original is lost."""

    served: int = 0
    lost: int = 0
    wrong: int = 0

    def __add__(self, other: "Audit") -> "Audit":
        return Audit(self.served + other.served, self.lost + other.lost, self.wrong + other.wrong)

    def figures(self, where: str = "") -> Figures:
        yield Check(f"Readings checked{where}", self.served, at_least=1)
        yield Check(f"Readings lost or wrong{where}", self.lost + self.wrong, at_most=0)


def values(row: Row) -> Sequence[int]:
    return memoryview(row).cast("i")


def audit(served: Sequence[Row], delivered: Iterable[Row], since: int = 0) -> Audit:
    """Rows before `since` may come, but are not owed. A repeat is neither lost nor wrong."""
    known, arrived = set(served), Counter(delivered)
    owed = Counter(served[since:]) - arrived
    lost = sum(len(values(row)) * count for row, count in owed.items())
    wrong = 0
    for row in arrived.keys() - known:
        present = [(at, value) for at, value in enumerate(values(row)) if value != ABSENT]
        whole = next((it for it in [*owed, *known] if has(it, present)), None)
        if whole is None:
            wrong += len(present)
        elif owed.pop(whole, 0):
            lost -= len(present)
    return Audit(sum(len(values(row)) for row in served[since:]), lost, wrong)


def has(row: Row, present: list[tuple[int, int]]) -> bool:
    whole = values(row)
    return all(at < len(whole) and whole[at] == value for at, value in present)
