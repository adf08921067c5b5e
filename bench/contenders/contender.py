"""What the comparison needs of a gateway."""

import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

from tests.rig.broker import Publish
from tests.rig.modbus import Devices
from tests.rig.process import Process
from tests.rig.registers import Row

POINTS = 100


class Contender(ABC):
    """Polls the device each second, or flat out, and publishes through the link at QoS 1."""

    title: str
    topic: str
    is_slow_to_start = False

    def __init__(self, devices: Devices, is_flat_out: bool) -> None:
        self.devices = devices
        self.is_flat_out = is_flat_out

    @staticmethod
    @abstractmethod
    def install(folder: Path) -> None:
        """Runs outside the sandbox, so it must run none of the gateway's own code."""

    @abstractmethod
    def start(self, installed: Path) -> Process: ...

    @abstractmethod
    def rows(self, publishes: Iterable[Publish]) -> list[Row]: ...


def run(folder: Path, *command: str | Path) -> None:
    subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)
