"""A site of three gateways: losing one, the store's load and wear, and memory."""

import signal
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from bench.figure import Check, Figure, Figures
from tests.rig import broker
from tests.rig.link import Link
from tests.rig.site import CLIENTS, Site, all_features, count_received, load_pages
from tests.rig.waiting import wait_for

CALLERS = 12


def fail_one(site: Site, victim: int, harm: signal.Signals) -> tuple[float, float]:
    """Seconds without service, and from its restart until the leaders are even again."""

    def is_served() -> bool:
        # A wildcard needs every group, so its SUBACK shows that all have a leader.
        return site.client(victim + 1, "client").subscribe("a/#")

    wait_for("service", is_served)
    harmed = time.monotonic()
    site.processes[victim].send(harm)
    wait_for("service", is_served)
    served = time.monotonic()
    site.processes[victim].kill()
    site.processes[victim] = site.gateways[victim].start()
    site.settle()
    return served - harmed, time.monotonic() - served


def failover(length: float) -> Figures:
    site = Site()
    for how, harm in [("Killed", signal.SIGKILL), ("Frozen", signal.SIGSTOP)]:
        rounds = [fail_one(site, turn % 3, harm) for turn in range(max(1, round(12 * length)))]
        outages, returns = zip(*rounds, strict=True)
        yield Figure(f"{how}: seconds without service, median", statistics.median(outages))
        yield Figure(f"{how}: seconds without service, longest", max(outages), at_most=3)
        yield Figure(f"{how}: seconds from its restart to even leaders, longest", max(returns))


def rate(work: Callable[[int, int], object], seconds: float) -> float:
    end = time.monotonic() + seconds

    def call(caller: int) -> int:
        count = 0
        while time.monotonic() < end:
            if work(caller, count) is False:
                raise RuntimeError("a subscription was refused")
            count += 1
        return count

    with ThreadPoolExecutor(CALLERS) as pool:
        return sum(pool.map(call, range(CALLERS))) / seconds


def load(groups: int, length: float) -> Figures:
    site = Site(groups)
    clients = [site.client(caller, f"client{caller}") for caller in range(CALLERS)]
    work: dict[str, Callable[[int, int], object]] = {
        "plain subscribes": lambda at, count: clients[at].subscribe(f"t/{at}/{count % 50}"),
        "wildcard subscribes": lambda at, count: clients[at].subscribe(f"w/{count % 10}/#"),
        "queries": lambda at, count: site.gateways[at % 3].ask(
            {"subscriptions": {"topic": f"t/{at}/{count % 50}"}}
        ),
    }
    for what, one in work.items():
        yield Figure(f"`groups = {groups}`: {what} a second", rate(one, 5 * length))
    if groups > 1:
        served = [sum(group["served"] for group in site.groups(at)) for at in range(3)]
        spread = 100 * (max(served) / min(served) - 1)
        yield Figure(
            f"`groups = {groups}`: % that the busiest serves above the idlest", spread, at_most=25
        )


def memory(length: float) -> Figures:
    broker.mosquitto()
    Link()
    site = Site(more=all_features)
    listeners = [site.listener(number) for number in range(3 * CLIENTS)]
    counts = [0] * len(listeners)
    for _ in range(round(60 * length)):
        time.sleep(1)
        counts = [count + count_received(it) for count, it in zip(counts, listeners, strict=True)]
        for at in range(3):
            load_pages(at)
    private = max(it.mib("RssAnon") for it in site.processes)
    yield Figure("Private MiB of the largest gateway", private, at_most=4)
    yield Check("Messages that each client heard, at least", min(counts), at_least=1)


def wear(length: float) -> Figures:
    site, count = Site(), max(1, round(40 * length))
    client, written = site.client(0, "client"), site.processes[1].written_bytes
    for what, topic in [("a plain filter", "t/{}"), ("a wildcard", "w/{}/#")]:
        before = written()
        for number in range(count):
            if not client.subscribe(topic.format(number)):
                raise RuntimeError("a subscription was refused")
            time.sleep(0.1)
        yield Figure(f"kB that a gateway writes for {what}", (written() - before) / count / 1e3)
    before = written()
    time.sleep(30 * length)
    yield Figure("kB that it writes in 30 s with no change", (written() - before) / 1e3)
