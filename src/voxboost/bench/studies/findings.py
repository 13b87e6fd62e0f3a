"""What a study reports."""

from dataclasses import dataclass, field
from typing import Any

from voxboost.bench.targets import Verdict


@dataclass
class Findings:
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)  # figures by name, for each thing measured
    verdicts: list[Verdict] = field(default_factory=list)

    def at_least(self, description: str, reached: float, goal: float) -> None:
        self.verdicts.append(Verdict(description, reached, goal, reached >= goal))

    def at_most(self, description: str, reached: float, goal: float) -> None:
        self.verdicts.append(Verdict(description, reached, goal, reached <= goal))
