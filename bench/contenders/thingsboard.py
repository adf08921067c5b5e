"""ThingsBoard Gateway with one ranged read, storage in files, and no rate limits."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion

from bench.audit import ABSENT
from bench.contenders.contender import POINTS, Contender, run
from tests.rig import broker, link, modbus
from tests.rig.broker import Publish
from tests.rig.modbus import Devices
from tests.rig.process import Process
from tests.rig.registers import Row, pack


def answer_session_limits() -> None:
    """Stands in for its server, without whose answer it sends nothing."""

    def answer(client: Client, _: object, request: MQTTMessage) -> None:
        none = {"messages": None, "telemetryMessages": None, "telemetryDataPoints": None}
        limits = {"rateLimits": none, "gatewayRateLimits": none}
        sizes = {"maxPayloadSize": 65_536, "maxInflightMessages": 100}
        client.publish(request.topic.replace("request", "response"), json.dumps(limits | sizes))

    client = Client(CallbackAPIVersion.VERSION2)
    client.on_message = answer
    client.connect("127.0.0.1", broker.PORT)
    client.subscribe("v1/devices/me/rpc/request/+")
    client.loop_start()


class ThingsBoard(Contender):
    title = "ThingsBoard Gateway 3.8"
    topic = "v1/gateway/telemetry"
    is_slow_to_start = True

    def __init__(self, devices: Devices, is_flat_out: bool) -> None:
        super().__init__(devices, is_flat_out)
        answer_session_limits()

    @staticmethod
    def install(folder: Path) -> None:
        run(folder, sys.executable, "-m", "venv", ".")
        packages = ["thingsboard-gateway==3.8.5", "pymodbus==3.9.2", "pyserial", "pyserial-asyncio"]
        run(folder, "bin/pip", "install", "--quiet", *packages)

    def start(self, installed: Path) -> Process:
        config = Path("config").resolve()
        config.mkdir(exist_ok=True)
        (config / "tb_gateway.json").write_text(json.dumps(self._gateway()))
        (config / "modbus.json").write_text(json.dumps(self._connector()))
        (config / "logs.json").write_text(json.dumps({"version": 1, "root": {"level": "ERROR"}}))
        program = [f"{installed}/bin/python", f"{installed}/bin/thingsboard-gateway"]
        return Process("thingsboard", "env", f"TB_GW_CONFIG_DIR={config}", *program)

    def _gateway(self) -> dict[str, object]:
        return {
            "thingsboard": {
                "host": "127.0.0.1",
                "port": link.PORT,
                "qos": 1,
                "security": {"type": "accessToken", "accessToken": "bench"},
                "remoteShell": False,
                "remoteConfiguration": False,
                "statistics": {"enable": False},
                "maxPayloadSizeBytes": 65_536,
            },
            "storage": {
                "type": "file",
                "data_folder_path": "./data/",
                "max_file_count": 100,
                "max_records_per_file": 10_000,
                "max_read_records_count": 100,
            },
            "grpc": {"enabled": False},
            "connectors": [{"name": "modbus", "type": "modbus", "configuration": "modbus.json"}],
        }

    def _connector(self) -> dict[str, object]:
        registers = {
            "tag": "${address}",
            "type": "16uint",
            "functionCode": 3,
            "objectsCount": 1,
            "address": f"0-{POINTS - 1}",
        }
        device = {
            "deviceName": "m",
            "type": "tcp",
            "method": "socket",
            "host": modbus.host(0),
            "port": modbus.PORT,
            "unitId": 1,
            "byteOrder": "BIG",
            "wordOrder": "BIG",
            "pollPeriod": 1 if self.is_flat_out else 1000,
            "attributes": [],
            "timeseries": [registers],
        }
        return {"name": "modbus", "logLevel": "ERROR", "master": {"slaves": [device]}}

    def rows(self, publishes: Iterable[Publish]) -> list[Row]:
        # A poll may be split over several publishes, and its time joins them again.
        rows: dict[int, list[int]] = defaultdict(lambda: [ABSENT] * POINTS)
        for publish in publishes:
            for entry in json.loads(publish.payload).get("m", []):
                for register, value in entry["values"].items():
                    rows[entry["ts"]][int(register)] = value
        return [pack(row) for row in rows.values()]
