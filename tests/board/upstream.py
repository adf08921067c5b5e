"""The vendor's side: mosquitto, which demands a client certificate, and `ampgate sub` behind it."""

from support import free_port

from tests.rig import broker
from tests.rig.process import Process


class Upstream:
    def __init__(self, cleanup):
        self._readings, self.link, port = [], None, free_port()
        broker.make_certificates()
        listener = f"listener 0 tls.sock\n{broker.TLS}require_certificate true"
        cleanup.enter_context(broker.mosquitto(listener, port=port))
        self.url = f"mqtt://127.0.0.1:{port}"
        self._sub = broker.Subscriber(self.url)
        cleanup.enter_context(self._sub.process)
        cleanup.callback(self.cut_link)
        self.restore_link()

    @property
    def readings(self):
        self._readings += self._sub.unread()
        return self._readings

    def of(self, device, point=None):
        mine = (it for it in self.readings if it["device"] == device)
        return [it for it in mine if point in (None, it["point"])]

    def values(self, device, point):
        return [it["value"] for it in self.of(device, point)]

    def cut_link(self):
        if self.link:
            self.link.kill()
        self.link = None

    def restore_link(self):
        ends = ["UNIX-LISTEN:uplink.sock,fork,unlink-early", "UNIX-CONNECT:tls.sock"]
        self.link = self.link or Process("link", "socat", *ends)
