"""A month's IP bytes, for the simulated EMS, PCS and battery at 1 Hz over mutual TLS."""

import json
import socket
import subprocess
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from ampgate.v1.data_pb2 import Envelope

from bench.figure import Check, Figure, Figures
from bench.receiver import parse
from tests.rig import broker
from tests.rig.gateway import BOARD, Gateway, simulated_board, uplink
from tests.rig.paths import AMPGATE
from tests.rig.process import run
from tests.rig.waiting import sleep_until, wait_for

DAY_SECONDS = 86_400
MONTH_SECONDS = 30 * DAY_SECONDS
# The handshake, the status and the catalog are over by then.
WARM_UP_SECONDS = 10
# The kinds of message that the three devices send, alarms aside.
MESSAGES = 10
URL = f"mqtts://127.0.0.1:{broker.PORT}"
CLIENT_TLS = "ca_file = 'ca.pem'\ncert_file = 'gateway.pem'\nkey_file = 'gateway.key'\n"
# The tap listens here, so that its traffic is not counted.
TAP_SOCKET = "tap.sock"


@dataclass(frozen=True)
class Case:
    # A key of `[uplink]`, or options of `ampgate init`.
    settings: str
    # The seconds after which its traffic repeats.
    cycle: int
    # The seconds that each message upstream stands for.
    resolution: int
    most_mb: float | None = None

    @property
    def is_from_init(self) -> bool:
        return self.settings.startswith("init")


CASES = {
    "summaries": Case('summarize = "5m"', cycle=300, resolution=300, most_mb=5),
    "every-reading": Case('interval = "5m"', cycle=300, resolution=1, most_mb=15),
    "budget": Case("init --budget 10MB", cycle=300, resolution=300, most_mb=10),
    "metered": Case("init --metered", cycle=60, resolution=1, most_mb=100),
    "default": Case("", cycle=60, resolution=1),
}


def loopback_bytes() -> int:
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line)
    return int(line.split(":")[1].split()[0])


def prepare_loopback() -> None:
    """Gives it Ethernet's packets, and checks that its counter starts at the IP header."""
    subprocess.run(["ip", "link", "set", "lo", "mtu", "1500", "gso_max_segs", "1"], check=True)
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        before = loopback_bytes()
        probe.sendto(b"", probe.getsockname())
        counted = loopback_bytes() - before
    if counted != 28:
        raise RuntimeError(f"IP's and UDP's headers were counted as {counted} bytes")


def add_to_uplink(gateway: Gateway, keys: str) -> None:
    gateway.file.write_text(gateway.file.read_text().replace("[uplink]\n", f"[uplink]\n{keys}"))


def configure(case: Case) -> Gateway:
    devices = simulated_board("line")
    gateway = Gateway(uplink(URL, "" if case.is_from_init else case.settings) + devices)
    if case.is_from_init:
        options = [f"--id={gateway.name}", f"--data-dir={gateway.name}", f"--uplink={URL}"]
        options += [f"--device={it}@line" for it in BOARD]
        run(AMPGATE, *case.settings.split(), "--force", "--config", gateway.file, *options)
        gateway.file.write_text(gateway.file.read_text().replace("#clock", "clock"))
    add_to_uplink(gateway, CLIENT_TLS)
    return gateway


def ages(publishes: Iterable[broker.Publish]) -> list[float]:
    """The seconds from each message of the devices to its arrival."""
    found = {}
    for publish in publishes:
        for batch in parse(Envelope, publish.payload).batches:
            if batch.topic not in ("alarm", "availability", "health"):
                for seq, unix_ms in enumerate(accumulate(batch.times), batch.first_seq):
                    found[batch.topic, seq] = publish.arrived - unix_ms / 1000
    return list(found.values())


def counters(gateway: Gateway) -> tuple[int, int, int]:
    """The kernel's count of bytes, the gateway's own, and the gateway's syncs."""
    status = gateway.status()
    return loopback_bytes(), status["uplink"].get("ip_bytes", 0), status["spool"]["syncs"]


def month(case: Case, length: float) -> Figures:
    prepare_loopback()
    broker.make_certificates()
    broker.mosquitto(f"{broker.TLS}require_certificate true\nlistener 0 {TAP_SOCKET}")
    wait_for("the broker", Path(TAP_SOCKET).exists)
    tap = broker.Tap("+/+/data/#", unix_socket=TAP_SOCKET)
    gateway = configure(case)
    check = run(AMPGATE, "check", "--json", "--config", gateway.file)
    estimate = json.loads(check.splitlines()[-1])["bytes_per_month"]
    # This puts one report into ten minutes, which the default of 15 would not.
    add_to_uplink(gateway, "health_interval = '5m'\n")

    seconds, began = case.cycle * max(1, round(600 * length / case.cycle)), time.monotonic()
    gateway.start_and_wait()
    sleep_until(began + WARM_UP_SECONDS)
    before, _ = counters(gateway), list(tap.unread())
    sleep_until(began + WARM_UP_SECONDS + seconds)
    counted, own, syncs = (now - then for now, then in zip(counters(gateway), before, strict=True))
    arrived = ages(tap.unread())

    how = f"`{case.settings}`" if case.settings else "Default"
    measured = counted * MONTH_SECONDS / seconds
    yield Figure(f"{how}: MB a month", measured / 1e6, at_most=case.most_mb)
    yield Check(f"{how}: % that its own count is off", 100 * abs(own / counted - 1), at_most=10)
    yield Figure(f"{how}: % that `check` is off", 100 * abs(estimate / measured - 1), at_most=25)
    share = len(arrived) / (MESSAGES * seconds / case.resolution)
    yield Check(f"{how}: % of the messages that arrived", 100 * share, at_least=99)
    if case.resolution == 1:
        yield Check(f"{how}: longest wait, s", max(arrived), at_most=case.cycle + 1)
    yield Figure(f"{how}: syncs a day", syncs * DAY_SECONDS / seconds)
