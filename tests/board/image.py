"""The board's root file system, as its vendor would hand it over, and the site's configuration."""

import shutil

from support import FETCHED, write_files

from tests.rig.paths import ROOT
from tests.rig.process import run

EXAMPLES = ROOT / "systemd/examples"

SITE = {
    "ampgate.toml": """
[gateway]
id_file = "/etc/machine-id"

[uplink]
url = "mqtts://broker:8883"
ca_file = "ca.pem"
cert_file = "gateway.pem"
key_file = "gateway.key"

[[bus]]
name = "meter"
port = "/dev/ttyS0"

[[bus]]
name = "ems"
port = "/dev/ttyS1"

[[bus]]
name = "usb"
port = "/dev/rs485"

[[bus]]
name = "can"
port = "can://can0"

[[bus]]
name = "adapter"
port = "can://slcan0"

[[device]]
name = "meter"
bus = "meter"
profile = "own profiles/counter.toml"
poll = "100ms"
timeout = "30s"

[[device]]
name = "ems"
bus = "ems"
profile = "ems"

[[device]]
name = "pylontech"
bus = "usb"
profile = "pylontech-rs485"
poll = "10ms"
timeout = "30s"

[[device]]
name = "dyness"
bus = "can"
profile = "pylontech-can"

[[device]]
name = "spare"
bus = "adapter"
profile = "pylontech-can"
""",
    "own profiles/counter.toml": """
protocol = "modbus"

[[message]]
id = 1
name = "count"
topic = "count"
points = [{ name = "count", registers = [0, 1], type = "u32" }]
""",
}

# What the packages' own scripts would have made, and the way in for the tests.
SYSTEM = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nsshd:x:100:100::/run/sshd:/bin/false\n"
    "engineer:x:1000:100::/:/bin/sh\n",
    "etc/group": "root:x:0:\nusers:x:100:\n",
    "etc/shadow": "root:*:::::::\nengineer:*:::::::\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files\n",
    "etc/machine-id": "",
    "etc/hostname": "board\n",
    "etc/hosts": "127.0.0.1 localhost board\n10.0.2.100 broker\n",
    "etc/pam.d/common-account": "account required pam_permit.so\n",
    "etc/pam.d/common-session-noninteractive": "session required pam_permit.so\n",
    **{f"etc/pam.d/common-{it}": "" for it in ["auth", "password", "session"]},
    "etc/sudoers": "Defaults secure_path=/usr/sbin:/usr/bin\nengineer ALL=NOPASSWD: ALL\n",
    "etc/ssh/sshd_config": "AuthorizedKeysFile /etc/ssh/key.pub\nHostKey /etc/ssh/key\n"
    "LoginGraceTime 0\n",
    "etc/systemd/network/eth0.network": "[Match]\nName=eth0\n[Network]\nAddress=10.0.2.15/24\n",
    # The second controller on the bus plays the battery.
    "etc/systemd/network/can1.network": "[Match]\nName=can1\n[CAN]\nBitRate=500K\n",
    "var/lib/dpkg/status": "",
}

# Each costs seconds of an emulated boot.
MASKED = """
dev-hugepages.mount dev-mqueue.mount getty.target kmod-static-nodes.service ldconfig.service
modprobe@.service sys-kernel-debug.mount sys-kernel-tracing.mount systemd-logind.service
systemd-journal-catalog-update.service systemd-modules-load.service
systemd-network-generator.service systemd-random-seed.service systemd-sysctl.service
systemd-update-utmp.service timers.target
"""
COLD_PLUG = """[Service]
ExecStart=
ExecStart=udevadm trigger --action add --subsystem-match pci --subsystem-match virtio
ExecStart=udevadm trigger --action add --sysname-match ttyS?
"""


def make_site(folder, certificates):
    site = write_files(folder, SITE)
    for name in ["ca.pem", "gateway.pem", "gateway.key"]:
        shutil.copy(certificates / name, site)
    return site


def hasten(root):
    run("systemctl", "--root", root, "mask", *MASKED.split())
    for unused in ["etc/init.d", "usr/lib/systemd/system-generators"]:
        shutil.rmtree(root / unused)
    for rules in (root / "usr/lib/udev/rules.d").iterdir():
        if rules.stem not in ["50-udev-default", "80-drivers", "99-systemd"]:
            rules.unlink()
    write_files(root, {"etc/systemd/system/systemd-udev-trigger.service.d/few.conf": COLD_PLUG})


def make_image(folder, site, flash):
    root, image = folder / "root", folder / "board.img"
    run("cp", "-a", FETCHED / "root", root)
    write_files(root, SYSTEM)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
    for file, place in [
        (folder / "key", "etc/ssh"),
        (folder / "key.pub", "etc/ssh"),
        (EXAMPLES / "80-can0.network", "etc/systemd/network"),
        (EXAMPLES / "can0.service", "etc/systemd/system"),
        (EXAMPLES / "70-rs485.rules", "etc/udev/rules.d"),
    ]:
        shutil.copy(file, root / place)
    hasten(root)
    run("systemctl", "--root", root, "enable", "ssh", "systemd-networkd")
    run("chmod", "-R", "go-w", root)
    run("chmod", "a+rX", "-R", root / "etc")
    for file, mode in [("etc/ssh/key", 0o600), ("usr/bin/sudo", 0o4755), ("tmp", 0o1777)]:
        (root / file).chmod(mode)
    run("fakeroot", "mke2fs", "-q", "-t", "ext4", "-b", "4096", "-d", root, image, "400M")
    shutil.rmtree(root)
    run(*flash, "--config", site, image)
