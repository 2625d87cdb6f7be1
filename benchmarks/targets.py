"""Print measured figures beside their targets."""

from typing import NamedTuple


class Result(NamedTuple):
    work: str
    measured: float
    target: float
    at_most: bool = False
    detail: str = ""

    @property
    def holds(self) -> bool:
        return self.measured <= self.target if self.at_most else self.measured >= self.target


def report(results: list[Result]) -> int:
    """The exit status: 1 if a target is missed."""
    print("\n| Work | Measured | Target | Holds | Detail |\n|---|---|---|---|---|")
    for result in results:
        target = f"{'at most' if result.at_most else 'at least'} {result.target:,g}"
        measured = f"{result.measured:,.{0 if result.measured > 100 else 2}f}"
        print(f"| {result.work} | {measured} | {target} | {'yes' if result.holds else 'NO'} | {result.detail} |")
    return int(not all(result.holds for result in results))
