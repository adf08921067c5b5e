"""Node-RED with no editor and a flow of two nodes, which sends a bare JSON array."""

import json
from collections.abc import Iterable
from pathlib import Path

from bench.contenders.contender import POINTS, Contender, run
from tests.rig import link, modbus
from tests.rig.broker import Publish
from tests.rig.process import Process
from tests.rig.registers import Row, pack


class NodeRed(Contender):
    title = "Node-RED 5.0"
    topic = "n"
    is_slow_to_start = True

    @staticmethod
    def install(folder: Path) -> None:
        channel = ["--override-channels", "--channel", "conda-forge"]
        run(
            folder,
            "micromamba",
            "create",
            "-yq",
            "--prefix",
            folder / "node",
            *channel,
            "nodejs=22",
        )
        npm = ["node/bin/node", "node/bin/npm", "install", "--prefix", ".", "--ignore-scripts"]
        packages = ["node-red@5.0.7", "node-red-contrib-modbus@5.23.3"]
        run(folder, *npm, "--no-audit", "--no-fund", *packages)

    def start(self, installed: Path) -> Process:
        settings = {
            "httpAdminRoot": False,
            "httpNodeRoot": False,
            "telemetry": {"enabled": False, "updateNotification": False},
            "mqttReconnectTime": 1000,
        }
        Path("settings.js").write_text(f"module.exports = {json.dumps(settings)}")
        Path("flows.json").write_text(json.dumps(self._flow()))
        program = [installed / "node/bin/node", installed / "node_modules/node-red/red.js"]
        options = ["--userDir", Path.cwd(), "--settings", Path.cwd() / "settings.js"]
        return Process("node-red", *program, *map(str, options), "flows.json")

    def _flow(self) -> list[dict[str, object]]:
        return [
            {"id": "flow", "type": "tab"},
            {
                "id": "device",
                "type": "modbus-client",
                "clienttype": "tcp",
                "tcpHost": modbus.host(0),
                "tcpPort": modbus.PORT,
                "tcpType": "DEFAULT",
                "unit_id": 1,
                # Its queue waits between commands, which would cap the rate.
                "bufferCommands": False,
                "clientTimeout": 1000,
                "reconnectOnTimeout": True,
            },
            {
                "id": "broker",
                "type": "mqtt-broker",
                "broker": "127.0.0.1",
                "port": link.PORT,
                "clientid": "node-red",
                "cleansession": False,
            },
            {
                "id": "read",
                "z": "flow",
                "type": "modbus-read",
                "server": "device",
                "dataType": "HoldingRegister",
                "adr": 0,
                "quantity": POINTS,
                "rate": 1,
                "rateUnit": "ms" if self.is_flat_out else "s",
                "wires": [["send"], []],
            },
            {
                "id": "send",
                "z": "flow",
                "type": "mqtt out",
                "broker": "broker",
                "topic": self.topic,
                "qos": "1",
            },
        ]

    def rows(self, publishes: Iterable[Publish]) -> list[Row]:
        return [pack(json.loads(publish.payload)) for publish in publishes]
