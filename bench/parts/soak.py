"""Three gateways with everything on live through one fault after another, with no restart."""

import json
import random
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from http.client import HTTPException
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from ampgate.v1.data_pb2 import Envelope

from bench.audit import audit, values
from bench.figure import Check, Figure, Figures
from bench.readings import Readings
from bench.receiver import Receiver, parse
from tests.rig import broker, gateway, webhook
from tests.rig.link import Link
from tests.rig.modbus import Devices
from tests.rig.paths import AMPGATE
from tests.rig.process import run
from tests.rig.registers import Row
from tests.rig.site import CLIENTS, Site, all_features, count_received, load_pages
from tests.rig.waiting import sleep_until, within

SECONDS = 1800
POINTS = 100
# Longer than it takes for a silent device to be reported offline.
FAULT_SECONDS = 20
CALM_SECONDS = 10
AUDIT_TRAIL_ENTRIES = 2048
# Enough changes of subscriptions to have passed through all of each Raft group's ring.
RING_RECONNECTS = 600
MANAGE = "[manage]\nkeys = ['fleet.pub']\ntrial = '60s'\n"
# The meter's readings go upstream raw, to be checked. The rest is summarized.
FIRST_GATEWAY = f"""
[[topic]]
name = 'power'
summarize = '0s'
[[recorder]]
trigger = 'alarm'
before = '10s'
after = '10s'
min_gap = '1m'
[[consumer]]
name = 'hook'
topics = ['power', 'lines']
http = '{webhook.URL}'
delay = '2s'
[home_assistant]
url = '{broker.URL}'
"""
PASSING_CONSUMER = "[[consumer]]\nname = 'passing'\ntopics = ['heartbeat']\nexec = ['/bin/false']\n"
ACTIVITIES = [
    "commands",
    "schedules",
    "jobs",
    "requests to resend",
    "loads of the page",
    "loads of history",
    "reconnects",
]


def tables(at: int) -> str:
    """The first is checked, the second gets configurations, and the third is over its budget."""
    if at == 0:
        # A late reply is rightly discarded, and the machine may be busy.
        devices = gateway.modbus_device(0, "timeout = '5s'") + gateway.json_program("program", 1)
        settings = "summarize = '1m'\nbudget = '100GB'"
        return all_features(at, settings) + MANAGE + devices + FIRST_GATEWAY
    if at == 1:
        return all_features(at) + MANAGE + "[home_assistant]\n"
    return all_features(at, "budget = '100MB'")


class Sample(NamedTuple):
    """Of each gateway."""

    private_mib: list[float]
    descriptors: list[int]


class Soak:
    def __init__(self) -> None:
        self.random = random.Random(1)
        self.upstream = broker.mosquitto("persistence true")
        self.tap, self.link, self.devices = broker.Tap("ampgate/g0/#"), Link(), Devices()
        self.entities = broker.Tap("homeassistant/#", "entities")
        self.hooked, self.hook_status = Readings(POINTS), 204
        webhook.serve(self._answer)
        gateway.write_modbus_profile(POINTS)
        run("minisign", "-G", "-W", "-p", "fleet.pub", "-s", "fleet.key")
        self.site = Site(more=tables)
        self.listeners = [self.site.listener(number) for number in range(3 * CLIENTS)]
        self.tried, self.failed = Counter[str](), Counter[str]()

    def _answer(self, _key: str, body: bytes) -> int:
        status = self.hook_status
        if status == 204:
            self.hooked.take(json.loads(body))
        return status

    @contextmanager
    def attempt(self, activity: str) -> Iterator[None]:
        """A failure is counted and printed, and the soak goes on."""
        self.tried[activity] += 1
        try:
            yield
        except (
            AssertionError,
            RuntimeError,
            OSError,
            HTTPException,
            subprocess.TimeoutExpired,
        ) as error:
            self.failed[activity] += 1
            print(f"one of the {activity} failed: {error!r}", file=sys.stderr)

    @contextmanager
    def link_cut(self) -> Iterator[None]:
        self.link.cut()
        yield
        self.link.restore()

    @contextmanager
    def broker_stopped(self) -> Iterator[None]:
        self.upstream.stop()
        yield
        self.upstream = broker.mosquitto("persistence true")

    @contextmanager
    def device_silent(self) -> Iterator[None]:
        self.devices.is_silent = True
        yield
        self.devices.is_silent = False

    @contextmanager
    def webhook_down(self) -> Iterator[None]:
        self.hook_status = 503
        yield
        self.hook_status = 204

    @contextmanager
    def failing_consumer_loaded(self) -> Iterator[None]:
        file = self.site.gateways[0].file
        usual = file.read_text()
        file.write_text(usual + PASSING_CONSUMER)
        self.site.processes[0].send(signal.SIGHUP)
        yield
        file.write_text(usual)
        self.site.processes[0].send(signal.SIGHUP)

    @contextmanager
    def jobs_sent(self) -> Iterator[None]:
        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(self._send_jobs)
            yield
            while not sending.done():
                self.live(5)
            sending.result()

    def _send_jobs(self) -> None:
        folder = Path("sent")
        folder.mkdir(exist_ok=True)
        topic = f"[[topic]]\nname = 'heartbeat'\ncount = {10 + self.tried['jobs']}\n"
        (folder / "ampgate.toml").write_text(self.site.gateways[1].file.read_text() + topic)
        for name in ("fleet.pub", "ca.pem", "g1.pem"):
            shutil.copy(name, folder)
        for task in ("g0 status", "g0 logs", "g0 history --since 1m", f"g1 config {folder}"):
            with self.attempt("jobs"):
                options = f"--key fleet.key --timeout 2m --gateway {task}"
                run(AMPGATE, "job", broker.URL, *options.split())

    def live(self, seconds: int) -> None:
        """What goes on each second, whatever the fault. A busy machine does less, and no longer."""
        began = time.monotonic()
        for second in range(seconds):
            sleep_until(began + second + 1)
            self._reconnect()
            with self.attempt("loads of the page"):
                load_pages(second % 3)
            if second % 5 == 0:
                self._command()
                self._load_history()
            if time.monotonic() > began + seconds:
                break

    def calm(self) -> None:
        """What goes on between two faults."""
        with self.attempt("schedules"):
            slots = [f"--slot=+{8 * at}s,6s,power_limit={1000 * at}" for at in (1, 2, 3)]
            run(AMPGATE, "schedule", "--config", self.site.gateways[0].file, "pcs", *slots)
        with self.attempt("requests to resend"):
            since = datetime.now(UTC) - timedelta(seconds=FAULT_SECONDS)
            gateway.request_again("g0", since, ["power", "temperature"])
        self.live(CALM_SECONDS)

    def warm_up(self) -> None:
        """Fills the audit trail and Raft's rings, whose growth could not be told from a leak."""
        # A command mostly waits for the disk, so several at once are quicker.
        with ThreadPoolExecutor(8) as pool:
            commands = [pool.submit(self._quick_command, it) for it in range(AUDIT_TRAIL_ENTRIES)]
            for _ in range(RING_RECONNECTS):
                self._reconnect()
            for command in commands:
                command.result()

    def _quick_command(self, number: int) -> None:
        """Through the socket, which spares starting `ampgate set`."""
        command = {
            "id": f"warm-up-{number}",
            "device": "pcs",
            "point": "power_limit",
            "value": number,
            "hold": "2s",
            "expires": (datetime.now(UTC) + timedelta(seconds=30)).isoformat(),
        }
        with self.attempt("commands"):
            result = json.loads(self.site.gateways[0].ask({"set": json.dumps(command)}))
            assert result["status"] == "applied", result

    def _reconnect(self) -> None:
        """One client reconnects, and all read what they have been sent."""
        number = self.random.randrange(len(self.listeners))
        with self.attempt("reconnects"):
            self.listeners[number].socket.close()
            self.listeners[number] = self.site.listener(number)
        for listener in self.listeners:
            # A client that could not reconnect has been counted, and is closed.
            with suppress(OSError):
                count_received(listener)

    def _command(self) -> None:
        value, file = self.random.randrange(8000), self.site.gateways[0].file
        with self.attempt("commands"):
            run(AMPGATE, *f"set --config {file} pcs power_limit {value} --hold 2s".split())

    def _load_history(self) -> None:
        now = int(time.time())
        span = f"from={now - 3600}&to={now}"
        paths = [f"/history.json?{span}", f"/history.csv?{span}&device=meter0&point=r2"]
        with self.attempt("loads of history"):
            load_pages(0, paths)

    def sample(self) -> Sample:
        processes = self.site.processes
        return Sample(
            [it.mib("RssAnon") for it in processes], [it.descriptors() for it in processes]
        )

    def deliveries(self) -> Figures:
        self.devices.is_silent = True
        time.sleep(3)
        served, receiver, topics = self.devices.registers[0].served, Receiver(), set[str]()

        def upstream() -> list[Row]:
            publishes = list(self.tap.unread())
            for it in publishes:
                if it.topic.split("/")[2] == "data":
                    topics.update(batch.topic for batch in parse(Envelope, it.payload).batches)
            return receiver.take(publishes).rows("meter0")

        destinations: dict[str, Callable[[], list[Row]]] = {
            " upstream": upstream,
            " at the webhook": lambda: self.hooked.rows("meter0"),
        }
        within(120, lambda: all(len(it()) >= len(served) for it in destinations.values()), pause=2)
        for where, rows in destinations.items():
            yield from audit(served, rows()).figures(where)
        counts = sorted(values(row)[0] for row in self.hooked.rows("program"))
        is_whole = counts == list(range(len(counts)))
        yield Check(
            "The program's lines at the webhook, with no gap", is_whole * len(counts), at_least=1
        )
        # Nobody asks for the raw messages of this topic, so only the recorder sends them.
        for what, topic in [("Summaries", "frequency-summary"), ("Recordings", "frequency")]:
            yield Check(f"{what} arrived", topic in topics, at_least=1)

    def activities(self) -> Figures:
        for activity in ACTIVITIES:
            yield Check(f"Number of {activity}", self.tried[activity], at_least=1)
            yield Check(f"Failed {activity}", self.failed[activity], at_most=0)
        yield Check("Entities announced", len(list(self.entities.unread())), at_least=POINTS)
        resent = self.site.gateways[0].status()["uplink"]["resend"]["sent"]
        yield Check("Messages sent again", resent, at_least=1)


def quarter(series: tuple[float, ...], number: int) -> float:
    return statistics.median(series[len(series) * (number - 1) // 4 : len(series) * number // 4])


def growth(of_each: list[list[float]]) -> float:
    """Of the gateway that grew most. The first quarter fills the caches."""
    return max(quarter(it, 4) - quarter(it, 2) for it in zip(*of_each, strict=True))


def soak(length: float) -> Figures:
    it, started = Soak(), time.monotonic()
    it.warm_up()
    began, samples = time.monotonic(), list[Sample]()
    print(f"the warm-up took {began - started:.0f} s", file=sys.stderr)
    events = [
        it.jobs_sent,
        it.link_cut,
        it.webhook_down,
        it.broker_stopped,
        it.failing_consumer_loaded,
        it.device_silent,
    ]
    for event in cycle(events):
        with event():
            it.live(FAULT_SECONDS)
        it.calm()
        samples.append(it.sample())
        seconds, (mib, descriptors) = time.monotonic() - began, samples[-1]
        private = " ".join(f"{each:.2f}" for each in mib)
        print(
            f"{seconds:5.0f} s: MiB {private}, descriptors {descriptors}, after {event.__name__}",
            file=sys.stderr,
        )
        if seconds >= SECONDS * length and len(samples) >= len(events):
            break
    yield Figure("Minutes", seconds / 60)
    yield Figure("Private MiB of the largest gateway, at the end", max(samples[-1].private_mib))
    yield Figure(
        "Growth of private MiB", growth([each.private_mib for each in samples]), at_most=0.5
    )
    yield Figure(
        "Growth of open descriptors", growth([[*each.descriptors] for each in samples]), at_most=2
    )
    yield from it.deliveries()
    yield from it.activities()
