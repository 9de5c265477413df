"""Counts a report's checks, and ends it with the line that tools/gpu_check reads."""

import sys
from typing import NoReturn


class Verdicts:
    def __init__(self) -> None:
        self.counts = {"passed": 0, "failed": 0, "skipped": 0}

    def note(self, verdict: str, finding: str) -> None:
        self.counts[verdict] += 1
        print(f"{verdict}: {finding}")

    def check(self, holds: bool, finding: str) -> None:
        self.note("passed" if holds else "failed", finding)

    def finish(self) -> NoReturn:
        print(", ".join(f"{count} {verdict}" for verdict, count in self.counts.items()))
        sys.exit(self.counts["failed"] > 0)
