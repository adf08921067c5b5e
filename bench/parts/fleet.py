"""1,000 real gateways into one broker and one `ampgate sub`, all cut off and let back at once."""

import time

from bench.audit import Audit, audit
from bench.figure import Check, Figure, Figures
from bench.readings import Readings
from tests.rig import broker, link
from tests.rig.gateway import Gateway, modbus_device, uplink, write_modbus_profile
from tests.rig.modbus import Devices
from tests.rig.waiting import wait_for, within

POINTS = 10
# One thread plays all devices and competes with all gateways. A late reply is rightly discarded.
LONG_TIMEOUT = "timeout = '60s'"


def fleet(length: float) -> Figures:
    count = max(1, round(1000 * length))
    write_modbus_profile(POINTS)
    broker.mosquitto()
    way, devices, sub = link.Link(), Devices(count, POINTS), broker.Subscriber()
    gateways = [
        Gateway(uplink(link.URL) + modbus_device(at, LONG_TIMEOUT), f"home-{at}").start()
        for at in range(count)
    ]
    wait_for("all to connect", lambda: way.connections == count)
    time.sleep(10)
    way.cut()
    time.sleep(10)
    way.restore()
    restored = time.monotonic()
    wait_for("all to return", lambda: way.connections == count)
    yield Check("Gateways", sum(it.is_running() for it in gateways), at_least=count)
    yield Figure("Seconds until the last is back", time.monotonic() - restored)
    time.sleep(10)
    devices.is_silent = True
    time.sleep(5)

    readings, owed = Readings(POINTS), POINTS * sum(len(it.served) for it in devices.registers)
    within(60, lambda: readings.take(sub.unread()).count >= owed, pause=1)
    yield Figure("Peak resident MiB of `sub`", sub.process.mib("VmHWM"))
    yield Figure("Private MiB of all gateways together", sum(it.mib("RssAnon") for it in gateways))
    rows = [readings.rows(f"meter{at}") for at in range(count)]
    yield Check(
        "Readings that `sub` printed twice",
        readings.count - POINTS * sum(map(len, rows)),
        at_most=0,
    )
    audits = (audit(it.served, got) for it, got in zip(devices.registers, rows, strict=True))
    yield from sum(audits, Audit()).figures()
