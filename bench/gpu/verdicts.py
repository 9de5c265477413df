"""Counts a report's checks, and ends it with the line that tools/gpu_check reads."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


class Verdicts:
    def __init__(self) -> None:
        self.counts = {"passed": 0, "failed": 0, "skipped": 0}

    def note(self, outcome: str, finding: str) -> None:
        self.counts[outcome] += 1
        print(f"{outcome}: {finding}")

    def check(self, holds: bool, finding: str) -> None:
        self.note("passed" if holds else "failed", finding)

    @contextmanager
    def going_on_after_a_crash(self) -> Iterator[None]:
        """Counts a program that fails as one failed check."""
        try:
            yield
        except subprocess.CalledProcessError as error:
            self.note("failed", str(error))

    def finish(self) -> NoReturn:
        print(", ".join(f"{count} {outcome}" for outcome, count in self.counts.items()))
        sys.exit(self.counts["failed"] > 0)
