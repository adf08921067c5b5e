"""The parts that can be asked for, and the order in which their workloads run."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Job:
    part: str
    # A contender's name, if the part is a comparison.
    case: str
    workload: Workload
    # It mostly waits, and takes no time but by a process's own clock, so others may run beside it.
    is_idle: bool = False
    # A file system of its own, which holds a loop device for as long as it runs.
    wants_disk: bool = True

    @property
    def name(self) -> str:
        return f"{self.part}-{self.case}".rstrip("-")


def jobs(contenders: list[str]) -> list[Job]:
    def for_each(part: str, run: Callable[[str, float], Figures], is_idle: bool) -> list[Job]:
        return [Job(part, name, partial(run, name), is_idle) for name in contenders]

    return [
        *(
            Job("month", name, partial(month.month, case), is_idle=True, wants_disk=False)
            for name, case in month.CASES.items()
        ),
        Job("flash", "up", partial(spool.flash, True), is_idle=True),
        Job("flash", "down", partial(spool.flash, False), is_idle=True),
        Job("payload", "1", partial(traffic.payload, 1, 2.5), is_idle=True),
        Job("payload", "30", partial(traffic.payload, 30, 0.5), is_idle=True),
        Job("size", "", traffic.size, is_idle=True),
        Job("memory", "", site.memory, is_idle=True),
        Job("wear", "", site.wear, is_idle=True),
        Job("scale", "devices", scale.devices, is_idle=True),
        *for_each("site", comparison.site, is_idle=True),
        *for_each("outage", comparison.outage, is_idle=True),
        *for_each("flat-out", comparison.flat_out, is_idle=False),
        Job("drain", "", spool.drain),
        Job("full", "", spool.full),
        Job("restarts", "", spool.restarts),
        Job("history", "", history.one_point),
        Job("history", "page", history.on_the_page),
        Job("can", "", can.saturated),
        Job("lanes", "", lanes.lanes),
        Job("failover", "", site.failover),
        Job("load", "1", partial(site.load, 1)),
        Job("load", "6", partial(site.load, 6)),
        Job("scale", "spool", scale.spool),
        Job("fleet", "", fleet.fleet),
        Job("ingest", "rate", ingest.rate),
        Job("ingest", "rows", ingest.rows),
        Job("ingest", "gateways", ingest.gateways),
        Job("soak", "", soak.soak, wants_disk=False),
    ]


def run(chosen: list[Job], length: float) -> dict[Job, list[Figure]]:
    def run_one(job: Job, delay: float = 0) -> list[Figure]:
        time.sleep(delay)
        began = time.monotonic()
        figures = sandbox.run(job.name, job.workload, length, job.wants_disk)
        print(f"{job.name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
        return figures

    idle = [job for job in chosen if job.is_idle]
    with ThreadPoolExecutor(len(idle) + 1) as pool:
        delays = [STAGGER_SECONDS * at for at in range(len(idle))]
        results = dict(zip(idle, pool.map(run_one, idle, delays), strict=True))
    return results | {job: run_one(job) for job in chosen if not job.is_idle}
