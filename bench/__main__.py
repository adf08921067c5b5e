"""Measures a release build, or $AMPGATE. The exit status is 1 if anything is missed."""

import argparse
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from bench import plan
from bench.contenders import CONTENDERS
from bench.figure import Figure, spell
from bench.parts import comparison
from bench.paths import OUTPUT, PEERS
from bench.report import chart, page, tables
from tests.rig.paths import AMPGATE


def parse_arguments() -> argparse.Namespace:
    parts = list(dict.fromkeys(job.part for job in plan.jobs(list(CONTENDERS))))
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; all but soak by default"
    )
    parser.add_argument(
        "--only",
        action="append",
        choices=CONTENDERS,
        help="compare only this gateway; may be repeated",
    )
    parser.add_argument(
        "--length",
        type=float,
        default=1,
        help="a share of each part's length and size, such as 0.2",
    )
    parser.add_argument(
        "--docs", action="store_true", help="write the figures into docs/performance.md"
    )
    arguments = parser.parse_args()
    arguments.parts = set(arguments.parts) or set(parts) - {"soak"}
    if unknown := arguments.parts - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    if not 0.05 <= arguments.length <= 100:
        parser.error("--length is from 0.05 to 100")
    is_partial = 0 < len(arguments.parts & set(plan.COMPARED)) < len(plan.COMPARED)
    if arguments.docs and (arguments.length != 1 or arguments.only or is_partial):
        parser.error("--docs takes full lengths, and the comparison whole or not at all")
    if not AMPGATE.is_file():
        parser.error(f"{AMPGATE} is missing; run `cargo build --release`")
    return arguments


def install(name: str) -> None:
    folder = PEERS / name
    if not (folder / "installed").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        CONTENDERS[name].install(folder)
        (folder / "installed").touch()


def forget_cached(files: Iterable[Path]) -> None:
    """As after a boot. What has just been written is cached, and mapped, in larger pieces."""
    os.sync()
    for path in filter(Path.is_file, files):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> int:
    arguments = parse_arguments()
    contenders = list(dict.fromkeys(arguments.only or CONTENDERS))
    if arguments.parts & set(plan.COMPARED):
        for name in contenders:
            install(name)
    forget_cached([AMPGATE, *PEERS.rglob("*")])
    results = plan.run(
        [job for job in plan.jobs(contenders) if job.part in arguments.parts], arguments.length
    )

    compared: tables.Comparison = defaultdict(dict)
    others: dict[str, list[Figure]] = defaultdict(list)
    for job, figures in results.items():
        if job.part in plan.COMPARED:
            compared[job.case] |= {figure.what: figure for figure in figures}
        else:
            others[job.part] += figures
    against_peers = comparison.against_peers(compared)
    for figure in against_peers:
        compared["ampgate"][figure.what] = figure
    blocks = {"machine": page.machine()} if arguments.parts != {"soak"} else {}
    if compared:
        blocks["comparison"] = tables.of_comparison(compared)
        (page.CHART if arguments.docs else OUTPUT / page.CHART.name).write_text(chart.svg(compared))
    blocks |= {part: tables.of_part(figures) for part, figures in others.items()}
    # It is run apart from the rest, perhaps elsewhere.
    if "soak" in blocks:
        blocks["soak"] = f"{page.processor()}\n\n{blocks['soak']}"
    report = "\n".join(f"## {name}\n\n{block}\n" for name, block in blocks.items())
    (OUTPUT / "report.md").write_text(report)
    print(report)
    if arguments.docs:
        page.update(blocks)

    named = [(job.name, it) for job, figures in results.items() for it in figures]
    named += [("comparison", it) for it in against_peers]
    missed = [(name, it) for name, it in named if it.is_missed]
    for name, it in missed:
        print(f"missed: {name}: {it.what}: {spell(it.value)} {it.target}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
