"""Upgrades from the last release's own packages to today's. `from-release` runs this file.

Each test cuts the link, lets the release gather a backlog and take a lease, and then deploys. Each
runs twice: with gateways that stop cleanly, and with gateways that are killed.
"""

import hashlib
import itertools
import json
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from devices import Inverter, alarm_frame
from image import make_site
from support import RELEASE, wait_for, write_files
from test_upgrade import PROGRAM, installed, wait_for_broker

from tests.rig.broker import whole_lines
from tests.rig.paths import AMPGATE
from tests.rig.process import Process, run

OLD_TREE = Path(os.environ["AMPGATE_OLD_RELEASE"])
OLD_RELEASE = OLD_TREE / "target/dist"
DATA = "/var/lib/ampgate"
OVERRIDES = "/etc/systemd/system/ampgate.service.d"

# The limit has no safe value, so only a lease knows what it must go back to. The consumer is
# unavailable until the file `available` exists.
CONTROL = """
[[device]]
name = "inverter"
bus = "usb"
profile = "limit.toml"
timeout = "30s"
writable = ["limit"]

[[consumer]]
name = "database"
topics = ["count"]
exec = ["/bin/sh", "-c", "cd /var/lib/ampgate; test -e available || exit 75; (cat; echo) >>taken"]
delay = "2s"
max_messages = 1000
"""
LIMIT = """
protocol = "modbus"

[[message]]
id = 1
name = "limit"
topic = "limit"
points = [{ name = "limit", registers = [0], type = "u16", write = { min = 0, max = 1000 } }]
"""
# The reason in a lease's result. A gateway that stops undoes its own lease, and one that is killed
# leaves it to the next program.
REASONS = {"SIGTERM": "the gateway is stopping", "SIGKILL": "the gateway has restarted"}
# How many of the meter's answers may be missing between two runs. A stop does not wait for the
# answer to its last poll. A kill also takes the last 50 ms, which a busy emulator stretches.
UNREAD_POLLS = {"SIGTERM": 1, "SIGKILL": 5}

# No limit, command or alarm is used twice, so none can pass for another.
numbers = itertools.count(1)


@pytest.fixture(scope="session")
def site(folder, upstream):
    site = make_site(folder / "site", certificates=folder)
    # The inverter takes the battery's place on the USB adapter.
    tables = (site / "ampgate.toml").read_text().split("\n\n")
    config = "\n\n".join(it for it in tables if 'bus = "usb"' not in it) + CONTROL
    return write_files(site, {"ampgate.toml": config, "limit.toml": LIMIT})


@pytest.fixture(scope="session")
def flash():
    return [OLD_TREE / "cross/flash", "--release", OLD_RELEASE]


@pytest.fixture(scope="session")
def inverter(board):
    return Inverter(board.plug_in("usb"))


@pytest.fixture(scope="session")
def events(upstream):
    """Returns all that `sub --events` has printed of one kind."""
    path, seen = Path("events.jsonl"), []
    with (
        path.open("wb") as output,
        path.open("rb") as lines,
        Process("events", AMPGATE, "sub", "--events", upstream.url, output=output) as sub,
    ):
        wait_for("the subscription", lambda: "subscribed" in sub.log.read_text())

        def of_kind(kind):
            seen.extend(map(json.loads, whole_lines(lines)))
            return [it for it in seen if it.get("event") == kind]

        yield of_kind


@pytest.fixture(scope="module", params=list(REASONS))
def stop_signal(request, board, inverter):
    """Installs the release on an empty data folder. systemd ends each gateway with this signal."""
    board.run(f"systemctl stop ampgate; rm -r {DATA}; mkdir -p {OVERRIDES}")
    board.run(f"cat >{OVERRIDES}/signal.conf", input=f"[Service]\nKillSignal={request.param}\n")
    with next(OLD_RELEASE.glob("*.deb")).open() as deb:
        board.run("cat >/tmp/ampgate.deb; dpkg --install /tmp/ampgate.deb", input=None, stdin=deb)
    return request.param


@pytest.fixture
def outage(board, upstream, inverter, events, stop_signal):
    assert running_program(board) == program_of(OLD_RELEASE) != program_of(RELEASE)
    wait_for_broker(board)
    board.run(f"rm -f {DATA}/available")
    upstream.cut_link()
    wait_for("the outage", lambda: not board.status()["uplink"]["connected"])
    return Outage(board, upstream, inverter, events, stop_signal)


def program_of(release):
    with tarfile.open(next(release.glob("*.tar.gz"))) as tarball:
        [name] = [it for it in tarball.getnames() if it.endswith("/usr/bin/ampgate")]
        return hashlib.file_digest(tarball.extractfile(name), "sha256").hexdigest()


def running_program(board):
    return board.run(f"sha256sum {PROGRAM}").split()[0]


class Outage:
    """What the gateways have been given while the link is cut, and the checks that it is kept."""

    def __init__(self, board, upstream, inverter, events, stop_signal):
        self.board, self.upstream, self.inverter = board, upstream, inverter
        self.events, self.stop_signal = events, stop_signal
        self.first_poll = board.wait_for_polls(1)
        self.alarms, self.leases = [], []

    def gather_a_backlog_and_take_a_lease(self):
        self.board.wait_for_polls(2)
        self.alarms.append(next(numbers))
        self.board.ems.sendall(alarm_frame(self.alarms[-1]))
        own, held = next(numbers), next(numbers)
        self.inverter.limits = [own]
        self.board.run(f"ampgate set inverter limit {held} --id set-{held} --hold 15m --ttl 2m")
        self.leases.append((own, held))
        self.board.wait_for_polls(50)
        assert self.inverter.limits == [own, held]

    def wait_for_the_lease_to_be_undone(self):
        own, held = self.leases[-1]
        wait_for("the lease's end", lambda: len(self.inverter.limits) > 2)
        assert self.inverter.limits == [own, held, own]

    def end_with_nothing_lost(self, runs):
        """The backlog is from that many runs of a gateway."""
        last_poll = self.board.wait_for_polls(10)
        assert not self.backlog(self.upstream.of("meter", "count"), last_poll)
        self.upstream.restore_link()
        self.board.run(f"touch {DATA}/available")
        self.board.wait_for_backlog_end()
        self.board.wait_for_new_reading(self.upstream)

        backlog = self.backlog(self.upstream.of("meter", "count"), last_poll)
        assert (backlog[0]["value"], backlog[-1]["value"]) == (self.first_poll, last_poll)
        self.check_that_runs_are_whole(backlog, runs)
        assert set(self.alarms) <= set(self.upstream.values("ems", "alarm"))
        assert {held for _, held in self.leases} <= set(self.upstream.values("inverter", "limit"))
        self.check_results()
        self.check_consumer(backlog, last_poll)
        assert self.events("loss") == self.events("consumer_loss") == []
        assert self.board.status()["dead_letters"] == 0
        self.wait_for_the_lease_to_be_undone()

    def backlog(self, readings, last_poll):
        mine = (it for it in readings if self.first_poll <= it["value"] <= last_poll)
        return sorted(mine, key=lambda it: it["value"])

    def check_that_runs_are_whole(self, backlog, count):
        runs = [list(readings) for _, readings in itertools.groupby(backlog, lambda it: it["run"])]
        assert len(runs) == count
        for readings in runs:
            seq, value = readings[0]["seq"], readings[0]["value"]
            wanted = [(seq + index, value + index) for index in range(len(readings))]
            assert [(it["seq"], it["value"]) for it in readings] == wanted
        unread = []
        for earlier, later in itertools.pairwise(runs):
            assert later[0]["seq"] == 1
            unread.append(later[0]["value"] - earlier[-1]["value"] - 1)
        print(f"\nreadings of each run: {[len(it) for it in runs]}; unread between them: {unread}")
        assert max(unread) <= UNREAD_POLLS[self.stop_signal]
        times = [it["time"] for it in backlog]
        assert times == sorted(times)

    def check_results(self):
        def results(held):
            mine = (it for it in self.events("result") if it["id"] == f"set-{held}")
            return {(it["status"], it["value"], it.get("reason")) for it in mine}

        for own, held in self.leases:
            wait_for("both results", lambda held=held: len(results(held)) >= 2)
            reason = REASONS[self.stop_signal]
            assert results(held) == {("applied", held, None), ("reverted", own, reason)}

    def check_consumer(self, backlog, last_poll):
        def names(readings):
            return {(it["run"], it["seq"], it["value"]) for it in readings}

        def taken():
            # The last line may be half written.
            lines = self.board.run(f"cat {DATA}/taken || :").splitlines()[:-1]
            readings = (it for line in lines if line for it in json.loads(line))
            return names(self.backlog(readings, last_poll))

        wait_for("the consumer's backlog", lambda: taken() >= names(backlog))
        assert taken() == names(backlog)


def test_a_failed_trial_goes_back_to_the_release_with_nothing_lost(board, outage):
    before = installed(board)
    outage.gather_a_backlog_and_take_a_lease()
    with ThreadPoolExecutor() as background:
        deploy = background.submit(run, *board.deploy_command(watch=600), status=1)

        def is_on_trial():
            assert not deploy.done(), deploy.result()
            is_started = "trial" in board.run(f"readlink {PROGRAM} || :")
            return is_started and board.unit("ActiveState") == "active"

        try:
            wait_for("the trial", is_on_trial)
            assert running_program(board) == program_of(RELEASE)
            outage.wait_for_the_lease_to_be_undone()
            outage.gather_a_backlog_and_take_a_lease()
        finally:
            # A gateway that ends has failed its trial.
            board.run("systemctl stop ampgate")
    assert "It has stopped" in deploy.result() and "Rolled back" in deploy.result()
    assert installed(board) == before
    assert running_program(board) == program_of(OLD_RELEASE)
    outage.wait_for_the_lease_to_be_undone()
    # The release, the trial, and the release again.
    outage.end_with_nothing_lost(runs=3)


def test_an_upgrade_from_the_release_loses_nothing(board, outage):
    outage.gather_a_backlog_and_take_a_lease()
    assert "installed and healthy" in run(*board.deploy_command())
    assert running_program(board) == program_of(RELEASE)
    assert board.run(f"readlink {PROGRAM}; dpkg --verify ampgate") == "/usr/bin/ampgate"
    outage.wait_for_the_lease_to_be_undone()
    # The release, the trial, and the installed program.
    outage.end_with_nothing_lost(runs=3)
