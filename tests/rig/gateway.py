"""Configures and starts ampgate. What is not named here is left at its default."""

import json
import socket
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tests.rig import broker, modbus
from tests.rig.mqtt import Client
from tests.rig.paths import AMPGATE
from tests.rig.process import Process
from tests.rig.waiting import wait_for

BOARD = ["ems", "pcs", "bms"]
# Counts its lines in `r0`, and has a fault for 5 s of each minute.
JSON_PROGRAM = """#!{python}
import itertools, json, time
began = time.monotonic()
for count in itertools.count():
    seconds = count / {rate}
    time.sleep(max(0, began + seconds - time.monotonic()))
    print(json.dumps(dict(count=count, fault=40 <= seconds % 60 < 45)))
"""
JSON_PROFILE = """protocol = 'json'
[[message]]
id = 1
name = 'power'
topic = 'lines'
points = [{ name = 'r0', path = 'count', type = 'u32' }]
[[message]]
id = 2
name = 'state'
points = [{ name = 'fault', path = 'fault', type = 'bool', alarm = true }]
"""


def uplink(url: str, settings: str = "") -> str:
    return f"[uplink]\nurl = '{url}'\n{settings}\n"


def bus(name: str, port: str, settings: str = "") -> str:
    return f"[[bus]]\nname = '{name}'\nport = '{port}'\n{settings}\n"


def device(name: str, on_bus: str, profile: str, settings: str = "") -> str:
    return f"[[device]]\nname = '{name}'\nbus = '{on_bus}'\nprofile = '{profile}'\n{settings}\n"


def write_modbus_profile(points: int) -> None:
    listed = (f"{{ name = 'r{at}', registers = [{at}], type = 'u16' }}" for at in range(points))
    Path("registers.toml").write_text(
        f"protocol = 'modbus'\n[[message]]\nid = 1\nname = 'power'\npoints = [{', '.join(listed)}]"
    )


def modbus_device(number: int, settings: str = "") -> str:
    name, port = f"meter{number}", f"tcp://{modbus.host(number)}:{modbus.PORT}"
    return bus(name, port) + device(name, name, "registers.toml", settings)


def simulator(line: str, *profiles: str) -> Process:
    """Plays these profiles' devices on a pseudo-terminal, to which `line` is a link."""
    process = Process("sim", AMPGATE, "sim", "--link", line, *(f"--profile={p}" for p in profiles))
    wait_for("the simulator", Path(line).exists)
    return process


def simulated_board(line: str) -> str:
    """Starts an EMS, a PCS and a battery at 1 Hz, and returns their tables."""
    simulator(line, *BOARD)
    settings = {"pcs": "writable = ['power_limit']"}
    return bus("board", line) + "".join(
        device(it, "board", it, settings.get(it, "")) for it in BOARD
    )


def json_program(name: str, lines_a_second: int) -> str:
    """Writes a program that prints JSON lines, and returns the tables of it as a device."""
    program = Path(name).resolve()
    program.write_text(JSON_PROGRAM.format(python=sys.executable, rate=lines_a_second))
    program.chmod(0o755)
    Path("lines.toml").write_text(JSON_PROFILE)
    return bus(name, f"exec://{program}") + device(name, name, "lines.toml")


def request_again(gateway: str, since: datetime, topics: list[str]) -> None:
    """Asks that gateway, through the broker, for what it has kept from then until now."""
    span = {"since": since.isoformat(), "until": datetime.now(UTC).isoformat(), "topics": topics}
    client = Client(broker.PORT, "asker", is_persistent=False)
    with client.socket:
        assert client.publish(f"ampgate/{gateway}/request/resend", json.dumps(span).encode())


class Gateway:
    """A configuration file, from which the gateway can be started any number of times."""

    def __init__(self, tables: str, name: str = "home-42", clock: str = "trusted") -> None:
        self.name = name
        self.file = Path(f"{name}.toml")
        self.file.write_text(
            f"[gateway]\nid = '{name}'\ndata_dir = '{name}'\nclock = '{clock}'\n{tables}"
        )

    def start(self) -> Process:
        return Process(self.name, AMPGATE, "run", "--config", self.file)

    def start_and_wait(self) -> Process:
        process = self.start()
        wait_for(f"{self.name} to answer", self.status)
        # Its ports are opened beside its socket, and opening one discards what waits there.
        time.sleep(0.5)
        return process

    def ask(self, request: object) -> Any:
        """What `ampgate status` and `subs` do, without the cost of starting them."""
        with socket.socket(socket.AF_UNIX) as admin:
            admin.settimeout(30)
            admin.connect(f"{self.name}/ampgate.sock")
            admin.sendall(json.dumps(request).encode() + b"\n")
            return json.loads(admin.makefile().readline())["Ok"]

    def status(self) -> Any:
        try:
            return self.ask("status")
        except (FileNotFoundError, ConnectionError):
            return None

    def segments(self) -> list[Path]:
        return list(Path(self.name, "spool-v1").glob("*.ordinary"))

    def spooled_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.segments())
