"""The parts that can be asked for, and the order in which their workloads run."""

import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from bench import sandbox
from bench.figure import Figure, Figures
from bench.parts import (
    can,
    comparison,
    fleet,
    history,
    ingest,
    lanes,
    month,
    scale,
    site,
    soak,
    spool,
    traffic,
)
from bench.sandbox import Workload

COMPARED = ["site", "outage", "flat-out"]
# So that the starts of workloads that run side by side do not all fall together.
STAGGER_SECONDS = 2


class Turn(Enum):
    """Workloads that mostly wait run side by side with the others of their turn."""

    # Light and long. It runs beside the next three turns.
    BACKGROUND = auto()
    # The comparison of CPU at 1 Hz, which busy neighbours would disturb.
    QUIET = auto()
    WAITING = auto()
    # It keeps a core busy for a while, and then waits.
    WORKING = auto()
    ALONE = auto()


@dataclass(frozen=True)
class Job:
    part: str
    # A contender's name, if the part is a comparison.
    case: str
    workload: Workload
    turn: Turn = Turn.ALONE
    # A file system of its own, which holds a loop device for as long as it runs.
    wants_disk: bool = True
    # After this long it is taken to hang.
    limit_minutes: int = 15

    @property
    def name(self) -> str:
        return f"{self.part}-{self.case}".rstrip("-")


def jobs(contenders: list[str]) -> list[Job]:
    def for_each(part: str, run: Callable[[str, float], Figures], turn: Turn) -> list[Job]:
        return [Job(part, name, partial(run, name), turn) for name in contenders]

    return [
        *(
            Job("month", name, partial(month.month, case), Turn.BACKGROUND, wants_disk=False)
            for name, case in month.CASES.items()
        ),
        *for_each("site", comparison.site, Turn.QUIET),
        Job("flash", "up", partial(spool.flash, True), Turn.WAITING),
        Job("flash", "down", partial(spool.flash, False), Turn.WAITING),
        Job("lanes", "", lanes.lanes, Turn.WAITING),
        *for_each("outage", comparison.outage, Turn.WAITING),
        Job("payload", "1", partial(traffic.payload, 1, 2.5), Turn.WAITING),
        Job("payload", "30", partial(traffic.payload, 30, 0.5), Turn.WAITING),
        Job("size", "", traffic.size, Turn.WAITING, wants_disk=False),
        Job("memory", "", site.memory, Turn.WAITING),
        Job("wear", "", site.wear, Turn.WAITING),
        *(
            Job("scale", name, workload, Turn.WAITING, wants_disk=False)
            for name, workload in scale.SIDE_BY_SIDE.items()
        ),
        Job("restarts", "", spool.restarts, Turn.WORKING),
        *for_each("flat-out", comparison.flat_out, Turn.ALONE),
        Job("drain", "", spool.drain),
        Job("full", "", spool.full),
        Job("history", "", history.one_point),
        Job("history", "page", history.on_the_page),
        Job("can", "", can.saturated),
        Job("failover", "", site.failover),
        Job("load", "1", partial(site.load, 1)),
        Job("load", "6", partial(site.load, 6)),
        Job("scale", "spool", scale.spool),
        Job("scale", "resending", scale.resending),
        Job("fleet", "", fleet.fleet),
        Job("ingest", "rate", ingest.rate),
        Job("ingest", "rows", ingest.rows),
        Job("ingest", "gateways", ingest.gateways),
        Job("soak", "", soak.soak, wants_disk=False, limit_minutes=60),
    ]


def run(chosen: list[Job], length: float) -> dict[Job, list[Figure]]:
    def run_one(job: Job, delay: float = 0) -> list[Figure]:
        time.sleep(delay)
        began, limit = time.monotonic(), 60 * job.limit_minutes * max(length, 1)
        try:
            figures = sandbox.run(job.name, job.workload, length, job.wants_disk, limit)
        except Exception:
            # Whatever went wrong, the other workloads' figures are still wanted.
            traceback.print_exc()
            figures = [sandbox.broken(job.name)]
        print(f"{job.name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
        return figures

    def start(turn: Turn) -> dict[Job, Future[list[Figure]]]:
        return {
            job: pool.submit(run_one, job, STAGGER_SECONDS * at)
            for at, job in enumerate(job for job in chosen if job.turn is turn)
        }

    with ThreadPoolExecutor(len(chosen)) as pool:
        started = start(Turn.BACKGROUND)
        time.sleep(STAGGER_SECONDS * len(started))
        for turn in (Turn.QUIET, Turn.WAITING, Turn.WORKING):
            of_turn = start(turn)
            wait(of_turn.values())
            started |= of_turn
    return {job: started[job].result() if job in started else run_one(job) for job in chosen}
