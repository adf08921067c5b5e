"""How long a day of history takes, in `ampgate history` and for the status page."""

import csv
import json
import statistics
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from bench.figure import Check, Figure, Figures
from bench.parts.spool import DAY_MESSAGES
from tests.rig.gateway import Gateway
from tests.rig.paths import AMPGATE
from tests.rig.process import run
from tests.rig.serial import Meter
from tests.rig.waiting import wait_for

# One of the registers that move at each poll.
POINT = 50
RUNS = 3
# The names and units that the page's chart gives to registers from POINT on.
FLOWS = {"pv_power": "W", "grid_power": "W", "battery_power": "W", "load_power": "W", "soc": "%"}


def one_point(length: float) -> Figures:
    meter = Meter()
    gateway = Gateway(meter.tables)
    gateway.start_and_wait()
    for _ in range(round(DAY_MESSAGES * length)):
        meter.send(meter.next_frame())
    served = [struct.unpack_from("i", row, 4 * POINT)[0] for row in meter.registers.served]

    def history(*options: str) -> list[str]:
        query = ["--since", "1d", "--point", f"r{POINT}", *options]
        return run(AMPGATE, "history", "--config", gateway.file, *query).splitlines()

    wait_for("the last message", lambda: len(history("--json")) >= len(served))
    for form, options in {"columns": [], "JSON": ["--json"], "CSV": ["--csv"]}.items():
        seconds = []
        for _ in range(RUNS):
            began = time.monotonic()
            history(*options)
            seconds.append(time.monotonic() - began)
        yield Figure(f"Seconds, as {form}", statistics.median(seconds), at_most=1)
    printed = [int(row["value"]) for row in csv.DictReader(history("--csv"))]
    wrong = sum(map(int.__ne__, printed, served)) + abs(len(printed) - len(served))
    yield Check("Readings checked", len(served), at_least=1)
    yield Check("Readings lost or wrong", wrong, at_most=0)


def on_the_page(length: float) -> Figures:
    meter, profile = Meter(), Path("meter.toml")
    for at, (name, unit) in enumerate(FLOWS.items(), POINT):
        profile.write_text(profile.read_text().replace(f"'r{at}'", f"'{name}', unit = '{unit}'"))
    gateway = Gateway("[http]\nlisten = '127.0.0.1:0'\n" + meter.tables)
    gateway.start_and_wait()
    since, messages = int(time.time()), round(DAY_MESSAGES * length)
    for _ in range(messages):
        meter.send(meter.next_frame())
    address = gateway.status()["http"]["listening"]

    def get(path: str, point: str = "") -> bytes:
        subject = f"&device=meter&point={point}" if point else ""
        with closing(HTTPConnection(address)) as connection:
            connection.request("GET", f"/{path}?from={since}&to={since + 86_400}{subject}")
            return connection.getresponse().read()

    def seconds(path: str, point: str = "") -> float:
        began = time.monotonic()
        get(path, point)
        return time.monotonic() - began

    wait_for("the last message", lambda: get("history.csv", "soc").count(b"\n") > messages)
    for what, request in {
        "the day's chart": ("history.json", ""),
        "one point's plot": ("history.json", "soc"),
        "one point's CSV": ("history.csv", "soc"),
    }.items():
        median = statistics.median(seconds(*request) for _ in range(RUNS))
        yield Figure(f"Page: seconds for {what}", median, at_most=1)
    charted = len(json.loads(get("history.json"))["figures"])
    yield Check("Page: figures in the chart", charted, at_least=len(FLOWS))

    # The thread that answers the status is the one that carries the telemetry.
    waits = []
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(lambda: [get("history.json") for _ in range(RUNS)])
        while not loading.done():
            began = time.monotonic()
            gateway.status()
            waits.append(time.monotonic() - began)
    yield Figure("Page: longest ms for a status while it loads", 1e3 * max(waits), at_most=50)
