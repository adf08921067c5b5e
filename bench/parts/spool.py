"""The spool's cost: what it writes, and how a backlog drains."""

import statistics
import time
from itertools import cycle

from bench.audit import audit
from bench.figure import Check, Figure, Figures
from bench.receiver import Receiver
from tests.rig import broker
from tests.rig.gateway import Gateway, uplink
from tests.rig.serial import Meter
from tests.rig.waiting import sleep_until, wait_for, within

DAY_MESSAGES = 86_400
# As full as the default cap of 256 MiB lets it be with nothing evicted.
FULL_BYTES = 253 << 20
SHORT_RUNS = 1000
# The longest that a gateway puts off saving what has been acknowledged.
LAST_SAVE_SECONDS = 120
# With this, the spool's files are the backlog, and they go as it drains.
NO_KEEP = "[storage]\nkeep = '0s'\n"


def flash(is_online: bool, length: float) -> Figures:
    meter, seconds, warm_up = Meter(), round(120 * length), 10
    if is_online:
        broker.mosquitto()
    process = Gateway(uplink(broker.URL) + meter.tables).start_and_wait()
    began = time.monotonic()
    for second in range(warm_up + seconds):
        if second == warm_up:
            before = process.written_bytes()
        meter.send(meter.next_frame())
        sleep_until(began + second + 1)
    state, target = ("up", 5) if is_online else ("down", 12)
    written = (process.written_bytes() - before) / seconds / len(meter.registers.values)
    yield Figure(f"Link {state}: bytes written a reading", written, at_most=target)
    yield Figure(f"Link {state}: kB written in the first 10 s", before / 1e3)


def drain(length: float) -> Figures:
    meter = Meter()
    gateway = Gateway(uplink(broker.URL) + NO_KEEP + meter.tables)
    process = gateway.start_and_wait()
    for _ in range(round(DAY_MESSAGES * length)):
        meter.send(meter.next_frame())
    time.sleep(1)
    process.stop()
    yield Figure("Backlog, MB", gateway.spooled_bytes() / 1e6)

    broker.mosquitto()
    tap, began, process = broker.Tap(), time.monotonic(), gateway.start()
    wait_for("an empty spool", lambda: not gateway.segments())
    yield Figure("Seconds to drain", time.monotonic() - began, at_most=30)
    peak = process.mib("VmHWM")
    process.stop()

    process = gateway.start_and_wait()
    for _ in range(30):
        meter.send(meter.next_frame())
        time.sleep(0.1)
    yield Figure("MiB that draining adds to memory, at its peak", peak - process.mib(), at_most=2)
    served, receiver = meter.registers.served, Receiver()
    within(10, lambda: len(receiver.take(tap.unread()).rows("meter")) >= len(served), pause=1)
    yield from audit(served, receiver.rows("meter")).figures()


def run_briefly(gateway: Gateway, meter: Meter) -> None:
    """The frame is sent until it is heard, because opening a port discards what waits there."""
    process, frame = gateway.start(), meter.next_frame()
    wait_for("the gateway to answer", gateway.status)

    def is_heard() -> bool:
        meter.send(frame)
        return any(it["name"] == "meter" and it["messages"] for it in gateway.status()["devices"])

    wait_for("a frame to be heard", is_heard)
    process.stop()


def restarts(length: float) -> Figures:
    meter, runs = Meter(), round(SHORT_RUNS * length)
    gateway = Gateway(uplink(broker.URL) + meter.tables)
    for _ in range(runs):
        run_briefly(gateway, meter)
    yield Check("Runs with a backlog", len(gateway.segments()), at_least=runs)

    broker.mosquitto()
    tap, began, process = broker.Tap(), time.monotonic(), gateway.start_and_wait()
    served, receiver = meter.registers.served, Receiver()
    within(600, lambda: len(set(receiver.take(tap.unread()).rows("meter"))) >= len(set(served)), 1)
    wait_for("an empty backlog", lambda: gateway.status()["uplink"]["backlog"] == 0, backoff=10)
    yield Figure("Seconds to drain", time.monotonic() - began)
    time.sleep(LAST_SAVE_SECONDS * min(length, 1))
    yield Figure("MB written", process.written_bytes() / 1e6, at_most=10)
    yield from audit(served, receiver.take(tap.unread()).rows("meter")).figures()


def fill(gateway: Gateway, meter: Meter, size: float) -> None:
    """With no broker there. The frames repeat, since making a million would take minutes."""
    bursts = cycle([b"".join(meter.next_frame() for _ in range(500)) for _ in range(20)])
    process = gateway.start_and_wait()
    while gateway.spooled_bytes() < size:
        meter.send(next(bursts))
    time.sleep(0.5)
    process.stop()


def full(length: float) -> Figures:
    meter = Meter()
    gateway = Gateway(uplink(broker.URL) + NO_KEEP + meter.tables)
    fill(gateway, meter, FULL_BYTES * length)
    broker.mosquitto()
    alarms = broker.Tap("+/+/data/alarm")
    # At QoS 0, so that the broker keeps nothing for it once it has gone.
    batches = broker.Tap("+/+/data/power", "batches", qos=0)
    began = time.time()
    gateway.start()
    first = batches.next().arrived
    batches.process.kill()
    yield Figure("Start to first batch, ms", 1000 * (first - began), at_most=300)

    delays = []
    for code in range(round(1000 * length)):
        time.sleep(0.04)
        sent = time.time()
        meter.alarm(code)
        delays.append(1000 * (alarms.next().arrived - sent))
    yield Figure("Alarm, last byte to a subscriber: median ms", statistics.median(delays))
    yield Figure("The same: p99 ms", statistics.quantiles(delays, n=100)[98], at_most=5)
    yield Check(
        "MB of backlog left after the last alarm", gateway.spooled_bytes() / 1e6, at_least=1
    )
