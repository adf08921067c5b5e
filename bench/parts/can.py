"""A saturated 1 Mbit/s bus, behind an slcan adapter that is played on a pseudo-terminal."""

import contextlib
import os
import struct
import time
from pathlib import Path

from bench.audit import audit
from bench.figure import Check, Figure, Figures
from bench.receiver import Receiver
from tests.rig import broker
from tests.rig.gateway import Gateway, bus, device, uplink
from tests.rig.registers import Registers, Row, pack
from tests.rig.serial import open_line
from tests.rig.waiting import sleep_until, within

IDS = range(0x100, 0x108)
# A USB adapter hands over what it has once a millisecond: here one frame of each id.
BURSTS_A_SECOND = 1000
# If this script is held up for longer, the rate falls: a bus cannot make up for lost time.
CATCH_UP_SECONDS = 0.02


def write_profile() -> None:
    points = ", ".join(f"{{ name = 'r{at}', byte = {2 * at}, type = 'u16' }}" for at in range(4))
    messages = (
        f"[[message]]\nid = {it}\nname = 'm{it}'\ntopic = 'power'\npoints = [{points}]\n"
        for it in IDS
    )
    Path("frames.toml").write_text("protocol = 'can'\n" + "".join(messages))


def make_bursts(count: int) -> tuple[list[bytes], list[Row]]:
    senders = {it: Registers(3, seed=it) for it in IDS}
    bursts, rows = list[bytes](), list[Row]()
    for number in range(count):
        frames = {it: [number % 65_536, *sender.advance()] for it, sender in senders.items()}
        lines = (
            f"t{it:03X}8{struct.pack('<4H', *row).hex().upper()}\r" for it, row in frames.items()
        )
        bursts.append("".join(lines).encode())
        rows += map(pack, frames.values())
    return bursts, rows


def saturated(length: float) -> Figures:
    write_profile()
    bursts, rows = make_bursts(round(20 * length * BURSTS_A_SECOND))
    line, port = open_line()
    # A bus does not wait: what the line cannot take is lost.
    os.set_blocking(line, False)
    broker.mosquitto()
    tap, receiver = broker.Tap(), Receiver()
    tables = bus("can", f"slcan://{port}", "bitrate = 1000000") + device(
        "node", "can", "frames.toml"
    )
    process = Gateway(uplink(broker.URL) + tables).start_and_wait()

    began, cpu = time.monotonic(), process.cpu_seconds()
    due = began
    for burst in bursts:
        due = max(due + 1 / BURSTS_A_SECOND, time.monotonic() - CATCH_UP_SECONDS)
        sleep_until(due)
        with contextlib.suppress(BlockingIOError):
            os.write(line, burst)
    seconds, cpu = time.monotonic() - began, process.cpu_seconds() - cpu
    yield Check("Frames a second", len(rows) / seconds, at_least=7900)
    yield Figure("% of a core", 100 * cpu / seconds, at_most=10)
    yield Figure("Private MiB", process.mib("RssAnon"))
    within(20, lambda: len(receiver.take(tap.unread()).rows("node")) >= len(rows), pause=1)
    yield from audit(rows, receiver.rows("node")).figures()
