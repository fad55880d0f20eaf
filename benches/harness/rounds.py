"""Interleaved rounds, and the tables that they make."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import TypeVar

Subject = TypeVar("Subject")
Figure = TypeVar("Figure")


def interleaved(
    subjects: Sequence[Subject], measure: Callable[[Subject], Figure], rounds: int
) -> list[tuple[Figure, ...]]:
    """Each subject's figures, after one round to warm up."""
    _warm_up, *measured = [[measure(subject) for subject in subjects] for _ in range(rounds + 1)]
    return list(zip(*measured, strict=True))


def heading(*columns: str) -> None:
    print()
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def typical(figures: Sequence[float], unit: str) -> str:
    middle = median(figures)
    return f"{middle:,.{0 if middle >= 100 else 1}f} {unit}"


def ratio(these: Sequence[float], those: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [this / that for this, that in zip(these, those, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
