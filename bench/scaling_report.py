"""Makes the runs behind the guide to scaling, prints their tables, and draws docs/plots/."""

import argparse
from collections.abc import Callable

from bench import (
    batch_report,
    buckets_report,
    pipeline_links_report,
    planner_report,
    timeline_report,
)
from bench.plots import FOLDER
from bench.runs import chosen_text, output_of


def draw_curve() -> None:
    flags = ["--parameters=7.5e9", "--ranks=64", f"--svg={FOLDER / 'scaling.svg'}"]
    print(output_of([planner_report.PLANNER, *flags]))


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "curve": draw_curve,
        "planner": planner_report.report,
        "pipeline": pipeline_links_report.report,
        "buckets": buckets_report.report,
        "timeline": lambda: timeline_report.report(str(text)),
        "batch": lambda: batch_report.report(str(text)),
    }
    parser = argparse.ArgumentParser(prog="bench/scaling", description=__doc__)
    parser.add_argument("--only", choices=parts, help="one part [all, in about half an hour]")
    parser.add_argument("--data", help="a text for the GPT [the project's own]")
    flags = parser.parse_args()
    text = chosen_text(parser, flags.data)
    for name, run in parts.items():
        if flags.only in (None, name):
            run()


if __name__ == "__main__":
    main()
