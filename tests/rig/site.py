"""Three gateways that talk over TLS."""

from collections.abc import Callable, Iterable
from contextlib import closing
from http.client import HTTPConnection
from typing import Any

from tests.rig import gateway, link
from tests.rig.gateway import Gateway
from tests.rig.mqtt import Client
from tests.rig.paths import ROOT
from tests.rig.process import run
from tests.rig.waiting import wait_for

NAMES = ["g0", "g1", "g2"]
LOCAL_PORT, SITE_PORT, HTTP_PORT = 1900, 7400, 8080
CLIENTS = 20


def all_features(at: int, uplink_settings: str = "") -> str:
    """An uplink, the status page and three simulated devices."""
    page = f"[http]\nlisten = '127.0.0.1:{HTTP_PORT + at}'\n"
    return gateway.uplink(link.URL, uplink_settings) + page + gateway.simulated_board(f"line{at}")


def load_pages(at: int, paths: Iterable[str] = ("/", "/metrics", "/healthz")) -> None:
    for path in paths:
        connection = HTTPConnection("127.0.0.1", HTTP_PORT + at, timeout=30)
        with closing(connection):
            connection.request("GET", path)
            response = connection.getresponse()
            response.read()
            # The health check rightly answers 503 during a fault.
            if response.status != 200 and (path, response.status) != ("/healthz", 503):
                raise RuntimeError(f"{path} answered {response.status}")


class Site:
    def __init__(self, groups: int = 6, more: Callable[[int], str] = lambda _: "") -> None:
        run(ROOT / "scripts/site-certificates", ".", *NAMES)
        members = ", ".join(f"{it} = '127.0.0.1:{SITE_PORT + at}'" for at, it in enumerate(NAMES))
        self.gateways = [
            Gateway(
                f"[local]\nlisten = '127.0.0.1:{LOCAL_PORT + at}'\n"
                f"[site]\nmembers = {{ {members} }}\ngroups = {groups}\nca_file = 'ca.pem'\n"
                f"cert_file = '{name}.pem'\nkey_file = '{name}.key'\n{more(at)}",
                name,
            )
            for at, name in enumerate(NAMES)
        ]
        self.processes = [it.start() for it in self.gateways]
        self.settle()

    def client(self, at: int, name: str, is_persistent: bool = True) -> Client:
        return Client(LOCAL_PORT + at % 3, name, is_persistent)

    def listener(self, number: int) -> Client:
        """A client that hears all three gateways."""
        client = self.client(number, f"client{number}", is_persistent=number % 2 == 0)
        client.subscribe("ampgate/+/live/#")
        client.socket.setblocking(False)
        return client

    def groups(self, at: int) -> Any:
        status = self.gateways[at].status()
        return status["site"]["groups"] if status else []

    def settle(self) -> None:
        def is_settled(at: int) -> bool:
            seen = [(it["leader"], it["voters"]) for it in self.groups(at)]
            return bool(seen) and all(it == (NAMES[n % 3], NAMES) for n, it in enumerate(seen))

        wait_for("even leaders", lambda: all(map(is_settled, range(3))))


def count_received(listener: Client) -> int:
    """Reads what waits, and counts the messages in it."""
    try:
        return listener.socket.recv(1 << 20).count(b'"values"')
    except BlockingIOError:
        return 0
