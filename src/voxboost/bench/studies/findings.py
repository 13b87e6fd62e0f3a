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

    def at_least(self, description: str, reached: float, goal: float) -> None:
        self.verdicts.append(Verdict(description, reached, goal, reached >= goal))

    def at_most(self, description: str, reached: float, goal: float) -> None:
        self.verdicts.append(Verdict(description, reached, goal, reached <= goal))
