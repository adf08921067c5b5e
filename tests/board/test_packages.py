"""The packages, the installer and the flashing command, on this machine and with no board."""

import gzip
import json
import os
import re
import shutil

import pytest
from support import RELEASE, make_release, write_files

from tests.rig.paths import AMPGATE, ROOT
from tests.rig.process import run

# One account has the number that the installer would try first, and a line lacks its end.
VENDOR = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nvendor:x:999:50::/:/bin/sh",
    "etc/group": "root:x:0:\nstaff:x:50:\ndialout:x:20:\n",
    "etc/shadow": "root:*:::::::\n",
}
ENABLED = "etc/systemd/system/multi-user.target.wants/ampgate.service"
OWN_FILES = {"etc/ampgate/ampgate.toml": "# mine\n", "var/lib/ampgate/backlog": "readings"}
FLASH = ROOT / "cross/flash"


@pytest.fixture
def root(tmp_path):
    return write_files(tmp_path / 'a "vendor\'s" root', VENDOR)


@pytest.fixture
def unpacked(tmp_path):
    run("tar", "-xzf", *RELEASE.glob("*.tar.gz"), "--strip-components", "1", "-C", tmp_path)
    return tmp_path


@pytest.fixture
def installer(root, unpacked):
    """Runs install.sh with busybox's commands and no others."""
    tools = unpacked / "tools"
    tools.mkdir()
    run("busybox", "--install", "-s", tools)
    busybox = ["fakeroot", "env", f"PATH={tools}", tools / "sh"]
    return lambda *options, **checks: run(
        *busybox, unpacked / "install.sh", "--root", root, *options, **checks
    )


def contents(folder):
    files = (it for it in folder.rglob("*") if it.is_file() and not it.is_symlink())
    return {str(it.relative_to(folder)): it.read_bytes() for it in files}


def make_image(root, *options, size="20M"):
    image = root.with_name("root fs?.ext4")
    mke2fs = ["fakeroot", "mke2fs", "-q", "-t", "ext4", *options]
    run(*mke2fs, "-d", root, root.with_name("image"), size)
    return root.with_name("image").rename(image)


def debugfs(image, request):
    with image.open() as file:
        return run("debugfs", "-R", request, "/dev/stdin", stdin=file)


def check_life_cycle(root, install, remove, purge):
    install()
    assert os.access(root / "usr/bin/ampgate", os.X_OK)
    assert run("systemctl", "--root", root, "is-enabled", "ampgate") == "enabled"
    assert (root / "etc/ampgate/ampgate.toml").read_text().startswith("# The gateway's")
    write_files(root, OWN_FILES)
    for step in [install, remove, install, remove]:
        step()
        assert {name: (root / name).read_text() for name in OWN_FILES} == OWN_FILES
        assert (root / "usr/bin/ampgate").exists() == (step is install)
    purge()
    assert list(root.rglob("*ampgate*")) == []
    account = "ampgate:x:997:998::/var/lib/ampgate:/bin/false"
    assert (root / "etc/passwd").read_text() == f"{VENDOR['etc/passwd']}\n{account}\n"


def test_the_installer_runs_on_busybox_and_only_a_purge_removes_a_user_s_files(root, installer):
    check_life_cycle(root, installer, lambda: installer("--remove"), lambda: installer("--purge"))


def test_so_does_the_debian_package(root, installer):
    write_files(root, {"var/lib/dpkg/status": ""})
    dpkg = ["fakeroot", "dpkg", f"--root={root}", "--log=/dev/null"]
    dpkg += ["--force-architecture", "--force-script-chrootless"]

    def install():
        run(*dpkg, "--install", *RELEASE.glob("*.deb"))
        assert "dpkg manages ampgate here" in installer(status=1)

    check_life_cycle(
        root, install, lambda: run(*dpkg, "-r", "ampgate"), lambda: run(*dpkg, "-P", "ampgate")
    )


def test_a_damaged_release_changes_nothing(root, unpacked, installer):
    before = contents(root)
    os.truncate(unpacked / "usr/bin/ampgate", 1000)
    assert "damaged" in installer(status=1)
    release = shutil.copytree(RELEASE, unpacked / "release")
    os.truncate(*release.glob("*.tar.gz"), 1000)
    assert "damaged" in run("fakeroot", FLASH, "--release", release, root, status=1)
    assert contents(root) == before and not (root / ENABLED).is_symlink()


def test_a_release_has_signatures_and_a_bill_of_materials(tmp_path):
    release, public, secret = (
        shutil.copytree(RELEASE, tmp_path / "a"),
        *map(tmp_path.joinpath, "ps"),
    )
    files = list(release.iterdir())
    run("minisign", "-G", "-W", "-p", public, "-s", secret)
    run(ROOT / "cross/sign", secret, release)
    for file in files:
        run("minisign", "-V", "-p", public, "-m", file)
    [bom] = release.glob("*.cdx.json")
    names = {it["name"] for it in json.loads(bom.read_text())["components"]}
    assert len(files) == 4 and {"rustls", "musl"} <= names and "tokio-postgres" not in names


def test_a_link_out_of_a_folder_is_not_followed(root, tmp_path):
    (tmp_path / "outside").mkdir()
    (root / "usr").symlink_to(tmp_path / "outside")
    assert "leads out of" in run("fakeroot", FLASH, root, status=1)
    assert list((tmp_path / "outside").iterdir()) == []


def test_an_image_and_a_folder_are_flashed_alike(root, tmp_path):
    site = {"ampgate.toml": "# mine\n", 'the "site\'s" keys/gateway 1.key': "secret"}
    site = write_files(tmp_path / "my site", site | {"hook": "", "hook.new": "a draft"})
    (site / "hook").chmod(0o755)
    (root / "etc/shadow").chmod(0o600)
    image = make_image(root)
    run(FLASH, "--config", site, image)
    # A second time, as for an upgrade: the configuration stays.
    run(FLASH, image)
    run("fakeroot", FLASH, "--config", site, root)

    (tmp_path / "dump").mkdir()
    debugfs(image, f"rdump / {tmp_path / 'dump'}")
    assert contents(tmp_path / "dump") == contents(root)
    assert contents(root / "etc/ampgate") == contents(site)
    assert (tmp_path / "dump" / ENABLED).readlink() == (root / ENABLED).readlink()
    for path, expected in [
        ("/usr/bin/ampgate", ("0755", "0", "0")),
        ("/etc/shadow", ("0600", "0", "0")),
        ("/etc/ampgate", ("0750", "0", "998")),
        ("/etc/ampgate/ampgate.toml", ("0640", "0", "998")),
        ("/etc/ampgate/hook", ("0750", "0", "998")),
        ("/var/lib/ampgate", ("0750", "997", "998")),
    ]:
        inode = debugfs(image, f"stat {path}")
        found = re.search(r"Mode: +(\d+).*User: +(\d+) +Group: +(\d+)", inode, re.S)
        assert found.groups() == expected, path


def test_links_in_an_image_lead_to_its_own_folders(root):
    for folder in ["data/state", "var"]:
        (root / folder).mkdir(parents=True)
    (root / "var/lib").symlink_to("/data/state")
    image = make_image(root)
    run(FLASH, image)
    assert "Type: directory" in debugfs(image, "stat /data/state/ampgate")


def test_an_image_that_keeps_small_files_in_their_inodes_keeps_its_accounts(root):
    image = make_image(root, "-O", "inline_data")
    run(FLASH, image)
    assert debugfs(image, "cat /etc/group").startswith(VENDOR["etc/group"] + "ampgate:")


def test_a_configuration_with_a_dead_link_is_refused(root, tmp_path):
    site = write_files(tmp_path / "site", {"ampgate.toml": ""})
    (site / "ca.pem").symlink_to("gone")
    before = contents(root)
    assert "ca.pem is a link" in run("fakeroot", FLASH, "--config", site, root, status=1)
    assert contents(root) == before


def test_an_image_that_cannot_take_it_is_left_as_it_was(root):
    image = make_image(root, size="3M")
    for words, change in [
        ("if the image is full", lambda: None),
        ("not a sound ext4", lambda: image.write_bytes(bytes(1 << 20) + image.read_bytes())),
    ]:
        change()
        before = contents(root.parent)
        assert words in run(FLASH, image, status=1)
        assert contents(root.parent) == before


def test_an_image_whose_boards_would_share_an_id_gets_a_warning(root):
    for machine_id, is_shared in [("", False), ("0123456789abcdef" * 2 + "\n", True)]:
        image = make_image(write_files(root, {"etc/machine-id": machine_id}))
        assert ("one gateway id" in run(FLASH, image, status=None)) == is_shared


def test_the_unit_is_verified_and_its_exposure_is_at_most_2(root, installer):
    installer()
    write_files(root, {"bin/sh": "", "usr/lib/systemd/system/sysinit.target": "[Unit]\n"})
    (root / "bin/sh").chmod(0o755)
    plain = root.rename(root.with_name("root"))
    analyze = ["systemd-analyze", f"--root={plain}", "--man=no", "--recursive-errors=no"]
    run(*analyze, "verify", "ampgate.service")
    unit = plain / "usr/lib/systemd/system/ampgate.service"
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


def test_the_commented_configuration_is_right_with_and_without_its_comments(tmp_path):
    text = (ROOT / "cross/ampgate.toml").read_text().replace("/etc/machine-id", "id")
    whole = re.sub(r"^#(?=\S)", "", text, flags=re.M)
    # With an uplink, the gateway reports on itself as a device.
    for config, devices in [(text, set()), (whole, {"inverter", "battery", "ampgate"})]:
        write_files(tmp_path, {"ampgate.toml": config, "id": "home-42"})
        said = run(AMPGATE, "check", "--json", "--config", tmp_path / "ampgate.toml")
        assert set(re.findall(r'"device":"(\w+)"', said)) == devices


def test_the_manual_the_completions_and_the_licences_are_there(unpacked):
    share = unpacked / "usr/share"
    assert "--config" in run("man", "--local-file", share / "man/man1/ampgate-run.1.gz")
    complete = "COMP_WORDS=(ampgate doc) COMP_CWORD=1; _ampgate ampgate doc ampgate"
    script = share / "bash-completion/completions/ampgate"
    assert run("bash", "-c", f'. "$0"; {complete}; echo "$COMPREPLY"', script) == "doctor"
    licences = gzip.decompress((share / "doc/ampgate/third-party-licences.gz").read_bytes())
    assert re.search(rb"==== tokio v[\d.]+: MIT\s+MIT License", licences)


def test_the_same_inputs_give_the_same_packages(tmp_path):
    first, second = (make_release(tmp_path / it, "1.0.0-rc.1") for it in "ab")
    assert contents(first) == contents(second)
    assert run("dpkg-deb", "--field", *first.glob("*.deb"), "Version") == "1.0.0~rc.1"
