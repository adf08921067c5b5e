"""`ampgate job`, against the board's systemd, with no use of its sshd but to set up and to look."""

import json
import shutil
import ssl
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from board import CONFIG
from support import free_port, make_release, wait_for, write_files
from test_upgrade import DOOMED

from tests.rig.paths import AMPGATE
from tests.rig.process import Process, run

MANAGE = '\n[manage]\nkeys = ["fleet.pub"]\ntrial = "24s"\n'
OVERRIDES = "/etc/systemd/system/ampgate-install.service.d"


@pytest.fixture(scope="module")
def job(board, upstream, folder):
    """Runs a job, and returns what it has printed. The board is as it was after the last test."""
    run("minisign", "-G", "-W", "-p", folder / "fleet.pub", "-s", folder / "fleet.key")
    board.run(
        "cat >/etc/ampgate/fleet.pub; chgrp ampgate /etc/ampgate/fleet.pub;"
        f"mkdir {OVERRIDES};"
        f"printf '[Service]\\nEnvironment=WATCH_SECONDS=15\\n' >{OVERRIDES}/short.conf;"
        "systemctl daemon-reload",
        input=(folder / "fleet.pub").read_text(),
    )
    board.run(f"cp {CONFIG} /root; cat >>{CONFIG}; systemctl reload ampgate", input=MANAGE)
    options = ["--gateway", board.status()["gateway"], "--key", folder / "fleet.key"]
    yield partial(run, AMPGATE, "job", upstream.url, *options, "--timeout", "5m")
    board.run(
        f"systemctl stop ampgate; cp /root/ampgate.toml {CONFIG};"
        f"rm -r /var/lib/ampgate/manage-v1 {OVERRIDES}; systemctl daemon-reload;"
        "systemctl start ampgate"
    )
    board.wait_for_new_reading(upstream)


@pytest.fixture(scope="module")
def releases(folder):
    """A folder that the board reaches as https://broker:8443."""
    served, port = folder / "served", free_port()
    served.mkdir()
    server = ThreadingHTTPServer(
        ("127.0.0.1", port), partial(SimpleHTTPRequestHandler, directory=served)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "broker.pem", folder / "broker.key")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with Process("https", "socat", "UNIX-LISTEN:https.sock,fork", f"TCP:127.0.0.1:{port}"):
        yield served
    server.shutdown()


def sent_site(site, folder, old, new):
    text = (site / "ampgate.toml").read_text() + MANAGE
    assert old in text
    shutil.copytree(site, folder / "site")
    return write_files(folder / "site", {"ampgate.toml": text.replace(old, new)})


def update(job, release, **checks):
    [tarball] = release.glob("*.tar.gz")
    url = f"https://broker:8443/{release.name}/{tarball.name}"
    return job("update", url, "--file", tarball, **checks)


def test_a_configuration_is_kept_and_the_gateway_goes_on_in_one_process(board, job, site, tmp_path):
    pid = board.unit("MainPID")
    said = job("config", sent_site(site, tmp_path, 'name = "spare"', 'name = "second"'))
    status = board.status()
    assert status["manage"]["configuration"] in said
    assert "second" in [it["name"] for it in status["devices"]]
    assert board.unit("MainPID") == pid


def test_one_with_a_wrong_broker_goes_back_and_loses_no_reading(
    board, job, upstream, site, tmp_path
):
    before, first = board.status()["manage"]["configuration"], board.wait_for_polls(1)
    said = job("config", sent_site(site, tmp_path, "broker:8883", "broker:8884"), status=1)
    assert "rolled back: it does not reach the broker" in said
    assert board.status()["manage"]["configuration"] == before
    readings = set(range(first, board.wait_for_polls(1)))
    wait_for("the backlog", lambda: readings <= set(upstream.values("meter", "count")))


def test_a_certificate_is_renewed(board, job, folder):
    def expiry():
        files = board.status()["certificates"]
        return next(it["expires"] for it in files if it["key"] == "uplink.cert_file")

    before = expiry()
    ca = ["openssl", "x509", "-req", "-CA", folder / "ca.pem", "-CAkey", folder / "ca.key"]
    job("certificate", "--", *ca, "-days", "3000")
    assert expiry() > before


def test_a_broken_update_goes_back(board, job, releases, tmp_path):
    before = board.run("sha256sum /usr/bin/ampgate")
    (tmp_path / "doomed").write_text(DOOMED)
    said = update(job, make_release(releases / "a", "801.0.0", tmp_path / "doomed"), status=1)
    assert "It has stopped" in said and "Rolled back" in said
    assert board.run("sha256sum /usr/bin/ampgate") == before


def test_an_update_is_installed_and_what_jobs_have_changed_stays(board, job, releases):
    before = board.status()
    inode = board.run("stat -c %i /usr/bin/ampgate")
    assert "installed and healthy" in update(job, make_release(releases / "b", "802.0.0"))
    assert board.run("stat -c %i /usr/bin/ampgate") != inode
    after = json.loads(job("--json", "status").partition("\n")[0])
    assert after["run"] != before["run"] and after["certificates"] == before["certificates"]
    assert after["manage"]["configuration"] == before["manage"]["configuration"]
    assert board.unit("User") == "ampgate"
