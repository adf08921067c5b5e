"""Site, Outage and Flat out, the same for each gateway."""

import time
from typing import NamedTuple

from bench.audit import Audit, audit
from bench.contenders import CONTENDERS
from bench.contenders.contender import POINTS
from bench.figure import Check, Figure, Figures
from bench.paths import PEERS
from tests.rig import broker
from tests.rig.link import Link
from tests.rig.modbus import Devices
from tests.rig.waiting import sleep_until, wait_for, within

PRIVATE = "Private MiB"
RESIDENT = "Resident MiB"
CPU = "CPU ms for 1,000 readings"
NETWORK = "Network bytes a reading"
DISK_ONLINE = "Disk bytes a reading, online"
DISK_OFFLINE = "Disk bytes a reading, offline"
LOST = "Readings lost in the outage"
THROUGHPUT = "Readings a CPU-second"
HEADLINES = [PRIVATE, RESIDENT, CPU, NETWORK, DISK_ONLINE, DISK_OFFLINE, LOST, THROUGHPUT]
RATIOS = {
    PRIVATE: "Private memory, times the best peer's",
    CPU: "CPU, times the best peer's",
    THROUGHPUT: "Readings a CPU-second, times the best peer's",
}
# It ends between two polls, and so does each step that follows.
WARM_UP_SECONDS = 5.5
GRACE_SECONDS = 30
# For those that keep a core busy as they start, so that nobody is measured meanwhile.
HEAD_START_SECONDS = 15


class Counters(NamedTuple):
    polls: int
    cpu_seconds: float
    network_bytes: int
    written_bytes: int


class Trial:
    def __init__(self, name: str, is_flat_out: bool = False) -> None:
        self._name = name
        broker.mosquitto()
        self.link, self._devices = Link(), Devices()
        self._served = self._devices.registers[0].served
        self._contender = CONTENDERS[name](self._devices, is_flat_out)
        self._tap = broker.Tap(self._contender.topic)
        self._publishes: list[broker.Publish] = []
        self.start()
        wait_for("the first poll", lambda: self._served)
        time.sleep(WARM_UP_SECONDS)
        self._began, self.first = time.monotonic(), self.counters()

    def start(self) -> None:
        self.process = self._contender.start(PEERS / self._name)

    def counters(self) -> Counters:
        cpu, written = self.process.cpu_seconds(), self.process.written_bytes()
        return Counters(len(self._served), cpu, self.link.bytes, written)

    def at(self, second: float) -> Counters:
        sleep_until(self._began + second)
        return self.counters()

    def finish(self) -> Audit:
        """Silences the device, and gives what is still on its way the time to arrive."""
        self._devices.is_silent = True
        publishes = self._publishes
        result = Audit()

        def is_complete() -> bool:
            nonlocal result
            time.sleep(3)
            publishes.extend(self._tap.unread())
            result = audit(self._served[:], self._contender.rows(publishes), self.first.polls)
            return result.lost == 0

        within(GRACE_SECONDS, is_complete)
        if any(publish.qos != 1 for publish in publishes):
            raise RuntimeError(f"{self._name} did not publish at QoS 1")
        return result

    def arrived_by(self, moment: float) -> int:
        """Readings, after `finish`."""
        rows = self._contender.rows(it for it in self._publishes if it.arrived <= moment)
        return POINTS * len(rows)

    def figure(
        self, what: str, value: float, kind: type[Figure] = Figure, **target: float
    ) -> Figure:
        """Only ampgate is held to the targets."""
        return kind(what, value, **(target if self._name == "ampgate" else {}))


def a_reading(before: Counters, after: Counters) -> tuple[float, float, float]:
    """CPU seconds, network bytes and written bytes."""
    polls, cpu, network, written = (late - early for early, late in zip(before, after, strict=True))
    readings = polls * POINTS
    return cpu / readings, network / readings, written / readings


def site(name: str, length: float) -> Figures:
    if not CONTENDERS[name].is_slow_to_start:
        time.sleep(HEAD_START_SECONDS)
    trial = Trial(name)
    cpu, network, written = a_reading(trial.first, trial.at(round(60 * length)))
    yield trial.figure(PRIVATE, trial.process.mib("RssAnon"), at_most=1.2)
    yield trial.figure(RESIDENT, trial.process.mib())
    yield trial.figure(CPU, cpu * 1e6)
    yield trial.figure(NETWORK, round(network, 2), at_most=1.64)
    yield trial.figure(DISK_ONLINE, written, at_most=5)
    result = trial.finish()
    yield trial.figure("Site: readings lost or wrong", result.lost + result.wrong, at_most=0)


def outage(name: str, length: float) -> Figures:
    trial, step = Trial(name), max(2, round(10 * length))
    cut = trial.at(step)
    trial.link.cut()
    killed = trial.at(2 * step)
    trial.process.kill()
    trial.start()
    restored = trial.at(3 * step)
    trial.link.restore()
    trial.at(6 * step)
    result = trial.finish()
    yield trial.figure(DISK_OFFLINE, a_reading(cut, killed)[2], at_most=12)
    yield Figure(
        "Outage: kB written from the restart to the link's return", restored.written_bytes / 1e3
    )
    yield trial.figure(LOST, result.lost, at_most=0)
    yield Check("Outage: readings polled", result.served, at_least=1)
    yield trial.figure("Outage: readings wrong", result.wrong, Check, at_most=0)


def flat_out(name: str, length: float) -> Figures:
    trial, seconds = Trial(name, is_flat_out=True), 10 * length
    began, rig_before = time.time(), time.process_time()
    last = trial.at(seconds)
    ended, rig = time.time(), time.process_time() - rig_before
    result = trial.finish()
    busy = last.cpu_seconds - trial.first.cpu_seconds
    arrived = trial.arrived_by(ended) - trial.arrived_by(began)
    yield trial.figure(THROUGHPUT, arrived / busy)
    yield Figure("Flat out: polls a second", (last.polls - trial.first.polls) / seconds)
    yield Figure("Flat out: % of a core, gateway", 100 * busy / seconds)
    yield Figure("Flat out: % of a core, device and link", 100 * rig / seconds)
    yield trial.figure("Flat out: readings lost or wrong", result.lost + result.wrong, at_most=0)


def against_peers(results: dict[str, dict[str, Figure]]) -> list[Figure]:
    """Times differ between machines, so their targets are ratios within one run."""
    ours, ratios = results.get("ampgate", {}), []
    for what, best, target in [
        (PRIVATE, min, {"below": 1.0}),
        (CPU, min, {"at_most": 0.5}),
        (THROUGHPUT, max, {"at_least": 6.0}),
    ]:
        peers = (it for name, it in results.items() if name != "ampgate" and what in it)
        theirs = [it[what].value for it in peers if it[what].value]
        if theirs and what in ours:
            ratios.append(Figure(RATIOS[what], ours[what].value / best(theirs), **target))
    return ratios
