"""The usual size, and ten times that.

Where they can, both sizes run at once, so that the machine's load is the same for both.
"""

import json
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from bench.audit import Audit, audit
from bench.figure import Check, Figure, Figures
from bench.parts.spool import DAY_MESSAGES, FULL_BYTES, NO_KEEP, fill
from bench.receiver import Receiver
from bench.sandbox import Workload
from tests.rig import broker, modbus
from tests.rig.gateway import (
    Gateway,
    bus,
    device,
    json_program,
    modbus_device,
    request_again,
    simulated_board,
    uplink,
    write_modbus_profile,
)
from tests.rig.modbus import Devices
from tests.rig.paths import AMPGATE
from tests.rig.process import Process, run
from tests.rig.serial import Meter
from tests.rig.site import HTTP_PORT, load_pages
from tests.rig.waiting import sleep_until, wait_for, within

POINTS_A_DEVICE = 20
MOST_SLOTS = 256
# Ten times, and a quarter for the noise of two timings.
LINEAR = 12.5
# A device's late reply is rightly discarded, and other workloads run beside these.
LONG_TIMEOUT = "timeout = '5s'"


class Cost(NamedTuple):
    cpu_seconds: float
    private_mib: float


def cost(process: Process) -> Cost:
    return Cost(process.cpu_seconds(), process.mib("RssAnon"))


def growth(small: Cost, large: Cost, what: str) -> Figures:
    cpu, memory = large.cpu_seconds / small.cpu_seconds, large.private_mib / small.private_mib
    yield Figure(f"{what}: CPU, times that of a tenth", cpu, at_most=LINEAR)
    yield Figure(f"{what}: private MiB", large.private_mib)
    yield Check(f"{what}: memory, times that of a tenth", memory, at_most=10)


class Pair:
    """Two gateways. `tables` takes 0 for the small one, and 1 for the large."""

    def __init__(self, tables: Callable[[int], str]) -> None:
        self.gateways = [Gateway(tables(at), name) for at, name in enumerate(["small", "large"])]
        self._processes = [it.start_and_wait() for it in self.gateways]
        self._before = [it.cpu_seconds() for it in self._processes]

    def measure(
        self, what: str, length: float, each_second: Callable[[int], object] = lambda _: None
    ) -> Figures:
        """What they have cost since they were ready."""
        began = time.monotonic()
        for second in range(max(10, round(60 * length))):
            each_second(0)
            each_second(1)
            sleep_until(began + second + 1)
        small, large = (
            Cost(it.cpu_seconds() - before, it.mib("RssAnon"))
            for it, before in zip(self._processes, self._before, strict=True)
        )
        yield from growth(small, large, what)


def many_devices(at: int) -> str:
    numbers = [range(5), range(5, 55)][at]
    return uplink(broker.URL) + "".join(modbus_device(it, LONG_TIMEOUT) for it in numbers)


def devices(length: float) -> Figures:
    write_modbus_profile(POINTS_A_DEVICE)
    broker.mosquitto()
    tap, played = broker.Tap(), Devices(55, POINTS_A_DEVICE)
    yield from Pair(many_devices).measure("50 devices of 20 points", length)
    played.is_silent = True
    time.sleep(5)
    receiver = Receiver().take(tap.unread())
    audits = (
        audit(it.served, receiver.rows(f"meter{at}")) for at, it in enumerate(played.registers)
    )
    yield from sum(audits, Audit()).figures()


def status_page(length: float) -> Figures:
    write_modbus_profile(POINTS_A_DEVICE)
    broker.mosquitto()
    Devices(55, POINTS_A_DEVICE)
    pair = Pair(lambda at: f"[http]\nlisten = '127.0.0.1:{HTTP_PORT + at}'\n{many_devices(at)}")
    paths = ["/", "/status.json", "/metrics"]
    yield from pair.measure("The status page of those", length, lambda at: load_pages(at, paths))


def one_device(at: int, derived: str = "") -> str:
    """100 or 1,000 registers. `derived` has the keys of a further point for each."""
    numbers = range([100, 1000][at])
    points = [f"{{ name = 'r{it}', registers = [{it}], type = 'u16' }}" for it in numbers]
    points += [f"{{ name = 'd{it}', {derived.format(it)} }}" for it in numbers if derived]
    Path(f"points{at}.toml").write_text(
        f"protocol = 'modbus'\n[[message]]\nid = 1\nname = 'power'\npoints = [{', '.join(points)}]"
    )
    port = f"tcp://{modbus.host(at)}:{modbus.PORT}"
    return bus("net", port) + device("meter", "net", f"points{at}.toml", LONG_TIMEOUT)


def summaries(length: float) -> Figures:
    broker.mosquitto()
    Devices(2, 1000)
    tap = broker.Tap("ampgate/large/data")
    pair = Pair(lambda at: uplink(broker.URL, "summarize = '5s'") + one_device(at))
    yield from pair.measure("Summaries of 1,000 points", length)
    yield Check("Publishes of summaries", len(list(tap.unread())), at_least=1)


def derived_alarms(length: float) -> Figures:
    broker.mosquitto()
    Devices(2, 1000)
    keys = "value = 'r{} > 5500', type = 'bool', alarm = true"
    pair = Pair(lambda at: uplink(broker.URL) + one_device(at, keys))
    yield from pair.measure("1,000 derived alarms", length)
    yield Check("Raised alarms", len(pair.gateways[1].status()["devices"][0]["alarms"]), at_least=1)


def home_assistant(length: float) -> Figures:
    broker.mosquitto()
    Devices(2, 1000)
    tap = broker.Tap("homeassistant/#")
    pair = Pair(lambda at: f"[home_assistant]\nurl = '{broker.URL}'\n{one_device(at)}")
    yield from pair.measure("1,000 entities in Home Assistant", length)
    yield Check("Entities announced", len({it.topic for it in tap.unread()}), at_least=1100)


def program(length: float) -> Figures:
    broker.mosquitto()
    pair = Pair(lambda at: uplink(broker.URL) + json_program(f"program{at}", [100, 1000][at]))
    yield from pair.measure("1,000 JSON lines a second", length)
    small, large = (it.status()["devices"][0]["messages"] for it in pair.gateways)
    yield Check("JSON lines, times those of a tenth", large / small, at_least=8)


def schedule(length: float) -> Figures:
    """A new version comes every ten seconds, and a slot begins every two."""
    pair, seconds = Pair(lambda at: simulated_board(f"line{at}")), [0, 0]

    def renew(at: int) -> None:
        if seconds[at] % 10 == 0:
            now = datetime.now(UTC)
            slots = [
                {
                    "start": (now + timedelta(seconds=2 * it)).isoformat(),
                    "duration": "2s",
                    "values": {"power_limit": it},
                }
                for it in range([MOST_SLOTS // 10, MOST_SLOTS][at])
            ]
            Path("slots.json").write_text(json.dumps({"slots": slots}))
            run(AMPGATE, "schedule", "--config", pair.gateways[at].file, "pcs", "slots.json")
        seconds[at] += 1

    yield from pair.measure(f"Schedules of {MOST_SLOTS} slots", length, renew)
    applied = json.dumps(pair.gateways[1].ask("audit")).count('"applied"')
    yield Check("Slots applied", applied, at_least=1)


SIDE_BY_SIDE: dict[str, Workload] = {
    "devices": devices,
    "status-page": status_page,
    "summaries": summaries,
    "derived-alarms": derived_alarms,
    "home-assistant": home_assistant,
    "program": program,
    "schedule": schedule,
}


def drain_cost(name: str, size: float) -> Cost:
    meter = Meter()
    gateway = Gateway(uplink(broker.URL, "max_rate = 0") + NO_KEEP + meter.tables, name)
    fill(gateway, meter, size)
    upstream, process = broker.mosquitto(), gateway.start()
    # Seldom, since listing a full spool takes a core from the gateway.
    if not within(600, lambda: not gateway.segments(), pause=0.2):
        raise TimeoutError("the spool did not drain")
    result = cost(process)
    process.stop()
    upstream.stop()
    return result


def spool(length: float) -> Figures:
    size = FULL_BYTES * length
    yield from growth(
        drain_cost("small", size / 10), drain_cost("large", size), "Draining a full spool"
    )


def resend_cost(name: str, messages: int) -> Cost:
    """From the request to the last acknowledgement."""
    meter = Meter()
    settings = "max_rate = 0\nresend_limit = '1GB'"
    gateway = Gateway(uplink(broker.URL, settings) + meter.tables, name)
    process, since = gateway.start_and_wait(), datetime.now(UTC)
    for _ in range(messages):
        meter.send(meter.next_frame())
    time.sleep(1)
    wait_for("an empty backlog", lambda: gateway.status()["uplink"]["backlog"] == 0, backoff=10)
    before = process.cpu_seconds()
    request_again(name, since, ["power"])
    # Seldom, since a status costs the gateway CPU too.
    if not within(120, lambda: gateway.status()["uplink"]["resend"]["sent"] >= messages, pause=1):
        raise TimeoutError("not all was sent again")
    result = Cost(process.cpu_seconds() - before, process.mib("RssAnon"))
    process.stop()
    return result


def resending(length: float) -> Figures:
    broker.mosquitto()
    count = round(DAY_MESSAGES * length)
    yield from growth(
        resend_cost("small", count // 10), resend_cost("large", count), "Sending a kept day again"
    )
