"""What a study is given, and what it reports."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from voxboost.bench.targets import Verdict


class Inputs(NamedTuple):
    seed: int
    data: Path  # a folder of real scans and models

    def file(self, name: str) -> Path:
        if not (path := self.data / name).exists():
            raise ValueError(f"this suite needs --data, a folder with {name}")
        return path.absolute()


@dataclass
class Findings:
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)  # figures by name, for each thing measured
    verdicts: list[Verdict] = field(default_factory=list)
    method: str = ""  # where the figures would mislead without it

    def at_least(self, description: str, reached: float, goal: float) -> None:
        self.verdicts.append(Verdict(description, reached, goal, reached >= goal))

    def at_most(self, description: str, reached: float, goal: float) -> None:
        self.verdicts.append(Verdict(description, reached, goal, reached <= goal))

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The figures' headings, and rows that each start with a name."""
        headings = list(dict.fromkeys(heading for figures in self.rows.values() for heading in figures))
        cells = ([name, *(figures.get(each, "") for each in headings)] for name, figures in self.rows.items())
        return headings, [[f"{each:.6g}" if isinstance(each, float) else str(each) for each in row] for row in cells]

    def as_data(self) -> dict[str, Any]:
        method = {"method": self.method} if self.method else {}
        return {"rows": self.rows, **method, "targets": [verdict._asdict() for verdict in self.verdicts]}
