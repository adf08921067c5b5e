"""`ampgate ingest` into PostgreSQL, beside a plain receiver in Python.

The broker queues the whole load while the receiver is stopped, so that the publisher takes none of
the processor. The receiver, the broker and the database then share the machine.
"""

import hashlib
import random
import sys
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import psycopg
from ampgate.v1.catalog_pb2 import Catalog, MessageType, Point
from ampgate.v1.data_pb2 import Batch, Envelope

from bench.figure import Check, Figure, Figures
from tests.rig import broker, mqtt
from tests.rig.paths import AMPGATE
from tests.rig.postgres import DSN, postgres
from tests.rig.process import Process
from tests.rig.waiting import wait_for

POINTS = 100
HTTP = "127.0.0.1:9470"

Publishes = Iterable[tuple[str, bytes]]


class Fleet:
    """Gateways that each send one message of random 16-bit values in a publish."""

    def __init__(self, count: int, points: int = POINTS) -> None:
        each = [Point(name=f"point_{at}", scale="0.1", unit="W") for at in range(points)]
        message = MessageType(device="inverter", name="power", topic="power", points=each)
        self.points = points
        self.catalogs = {
            name: Catalog(gateway=name, messages=[message]).SerializeToString()
            for name in (f"home-{at}" for at in range(count))
        }
        self.readings = 0
        self.raw_sum = 0
        self._random = random.Random(1)

    def publishes(self, seqs: Iterable[int]) -> Iterator[tuple[str, bytes]]:
        hashes = {name: hashlib.sha256(it).digest()[:8] for name, it in self.catalogs.items()}
        for name, catalog in self.catalogs.items():
            yield f"ampgate/{name}/catalog/{hashes[name].hex()}", catalog
        for seq in seqs:
            for name, digest in hashes.items():
                raws = memoryview(self._random.randbytes(2 * self.points)).cast("H").tolist()
                self.readings += self.points
                self.raw_sum += sum(raws)
                batch = Batch(
                    topic="power",
                    run=1,
                    first_seq=seq,
                    catalog=int.from_bytes(digest),
                    messages=[0],
                    times=[int(time.time() * 1000)],
                    integers=[after - before for before, after in pairwise([0, *raws])],
                )
                yield f"ampgate/{name}/data/power", Envelope(batches=[batch]).SerializeToString()


def queue(publishes: Publishes) -> None:
    client = mqtt.Client(broker.PORT, "fleet", is_persistent=False)
    for topic, payload in publishes:
        assert client.publish(topic, payload)


def ingest(name: str) -> Process:
    return Process(name, AMPGATE, "ingest", broker.URL, "--postgres", DSN, "--http", HTTP)


def plain(name: str) -> Process:
    return Process(name, sys.executable, "-m", "bench.contenders.plain_receiver", DSN)


def metric(name: str) -> float:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        lines = opener.open(f"http://{HTTP}/metrics").read().decode().splitlines()
    except OSError:
        return 0
    return next(float(it.split()[1]) for it in lines if it.startswith(f"ampgate_ingest_{name} "))


def query(sql: str) -> float:
    with psycopg.connect(DSN) as database:
        row = database.execute(sql).fetchone()
        assert row
        return float(row[0])


def make_session(start: Callable[[str], Process]) -> None:
    process = start(f"{start.__name__}-session")
    wait_for("the subscription", lambda: "subscribed" in process.log.read_text())
    process.stop()


def bytes_on_disk(schema: str) -> float:
    """All tables of the schema, with their indexes."""
    return query(
        "SELECT sum(pg_total_relation_size(oid)) FROM pg_class "
        f"WHERE relkind = 'r' AND relnamespace = '{schema}'::regnamespace"
    )


def wrong(fleet: Fleet, table: str) -> bool:
    sums = f"count(*) <> {fleet.readings} OR 10 * sum(value) <> {fleet.raw_sum}"
    return bool(query(f"SELECT {sums} FROM {table}"))


def rate(length: float) -> Figures:
    """Each time counts from the receiver's start to its last commit."""
    postgres()
    count = max(1, round(1000 * length))

    with broker.mosquitto():
        make_session(ingest)
        ours = Fleet(count)
        queue(ours.publishes(range(1, 201)))
        began = time.monotonic()
        with ingest("ingest") as process:
            wait_for("ingest", lambda: metric("readings_total") >= ours.readings, backoff=2)
            our_rate = ours.readings / (time.monotonic() - began)
            cpu_seconds = process.cpu_seconds()
    yield Figure("Readings a second, `ingest`", our_rate, at_least=500_000)
    yield Figure("Readings a CPU-second of `ingest` itself", ours.readings / cpu_seconds)
    is_wrong = wrong(ours, "ampgate.readings")

    with broker.mosquitto():
        make_session(plain)
        theirs = Fleet(count)
        queue(theirs.publishes(range(1, 21)))
        began = time.monotonic()
        with plain("plain") as process:
            done = f"stored {theirs.readings}."
            wait_for("the plain receiver", lambda: done in process.log.read_text(), backoff=100)
            their_rate = theirs.readings / (time.monotonic() - began)
    yield Figure("Readings a second, the plain receiver", their_rate)
    yield Figure("`ingest`, times the plain receiver", our_rate / their_rate, at_least=5)
    our_bytes = bytes_on_disk("ampgate") / ours.readings
    yield Figure("Bytes a reading on disk, `ingest`", our_bytes, at_most=15)
    their_bytes = bytes_on_disk("public") / theirs.readings
    yield Figure("Bytes a reading on disk, the plain receiver", their_bytes)
    yield Check("Tables with a wrong count or sum", is_wrong + wrong(theirs, "readings"), at_most=0)


def rows(length: float) -> Figures:
    """A message of one reading shows what a row costs."""
    postgres()
    broker.mosquitto()
    make_session(ingest)
    fleet, empty = Fleet(max(1, round(500 * length)), points=1), bytes_on_disk("ampgate")
    queue(fleet.publishes(range(1, 201)))
    ingest("ingest")
    wait_for("ingest", lambda: metric("readings_total") >= fleet.readings, backoff=2)
    grown = bytes_on_disk("ampgate") - empty
    yield Figure("Bytes on disk for a message of one reading", grown / fleet.readings)


def gateways(length: float) -> Figures:
    """Each gateway has a catalog of its own, and a gap, as after the loss of a broker."""
    postgres()
    broker.mosquitto()
    make_session(ingest)
    fleet = Fleet(max(1, round(50_000 * length)))
    count = len(fleet.catalogs)
    queue(fleet.publishes([1, 2, 4, 5]))
    began, process = time.monotonic(), ingest("ingest")
    wait_for("ingest", lambda: metric("readings_total") >= fleet.readings, backoff=2)
    seconds = time.monotonic() - began
    wait_for("the gaps", lambda: metric("gateways_with_gaps") == count, backoff=2)
    wait_for("a request", lambda: metric("resend_requests_total"), backoff=2)
    yield Check(
        "Gateways in the view", query("SELECT count(*) FROM ampgate.gateways"), at_least=count
    )
    yield Figure(f"{count:,} gateways: seconds for a catalog and four publishes each", seconds)
    yield Figure(
        f"{count:,} gateways: peak resident MiB of `ingest`", process.mib("VmHWM"), at_most=200
    )
