"""A Cortex-A53 board in QEMU, with serial ports, USB, CAN, and power that can be cut."""

import json
import shutil

from devices import Meter, connect
from support import FETCHED, free_port, wait_for

from tests.rig.paths import ROOT
from tests.rig.process import Process, run

CONFIG = "/etc/ampgate/ampgate.toml"
MACHINE = """
-M virt -cpu cortex-a53 -m 256 -nodefaults -display none -serial file:console.log
-drive file=nbd:unix:disk.sock,format=raw,if=none,id=disk -device virtio-blk-pci,drive=disk
-device virtio-net-pci,netdev=net,romfile= -device virtio-rng-pci
-chardev socket,id=meter,path=meter.sock,server=on,wait=off
-chardev socket,id=ems,path=ems.sock,server=on,wait=off
-chardev socket,id=slcan,path=slcan.sock,server=on,wait=off
-device pci-serial-4x,chardev1=meter,chardev2=ems,chardev3=slcan
-chardev socket,id=usb,path=usb.sock,server=on,wait=off
-device qemu-xhci -device usb-serial,chardev=usb
-object can-bus,id=can -device kvaser_pci,canbus=can -device kvaser_pci,canbus=can
"""
# The last three only save time.
KERNEL_OPTIONS = "console=ttyAMA0 quiet net.ifnames=0 cryptomgr.notests init_on_alloc=0 audit=0"
# The guest reaches the broker's and the download server's sockets, and nothing else.
NETWORK = (
    "user,id=net,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{}-:22,"
    "guestfwd=tcp:10.0.2.100:8883-cmd:socat - UNIX-CONNECT:uplink.sock,"
    "guestfwd=tcp:10.0.2.100:8443-cmd:socat - UNIX-CONNECT:https.sock"
)
# A write stays in nbdkit's cache, and dies with it, until the guest flushes. The flush ends at this
# machine's page cache, so that its own disk sets no pace.
DISK = """
nbdkit --foreground --unix disk.sock --pidfile disk.pid --filter=cache --filter=fua file board.img
cache=writeback cache-min-block-size=4096 fuamode=discard
"""


def qemu_command():
    """The machine's own QEMU, or else the one that `fetch` has unpacked."""
    if shutil.which("qemu-system-aarch64"):
        return ["qemu-system-aarch64"]
    qemu = FETCHED / "qemu"
    libraries = ":".join(map(str, [*qemu.glob("lib/*-linux-*"), *qemu.glob("usr/lib/*-linux-*")]))
    return ["env", f"LD_LIBRARY_PATH={libraries}", qemu / "usr/bin/qemu-system-aarch64"]


class Board:
    def __init__(self, folder):
        self.folder, self.meter, self.processes, self.lines = folder, Meter(), [], []

    def power_on(self):
        folder, port = self.folder, free_port()
        for stale in ["disk.sock", "disk.pid", "usb.sock", "ssh.sock"]:
            (folder / stale).unlink(missing_ok=True)
        self.processes.append(Process("nbdkit", *DISK.split()))
        wait_for("the disk", (folder / "disk.pid").exists)
        command = [*qemu_command(), *MACHINE.split(), "-netdev", NETWORK.format(port)]
        command += ["-kernel", FETCHED / "vmlinuz", "-initrd", FETCHED / "initrd"]
        qemu = Process("qemu", *command, "-append", KERNEL_OPTIONS)
        self.processes.append(qemu)
        wait_for("QEMU", lambda: (folder / "usb.sock").exists() or not qemu.is_running())
        assert qemu.is_running(), f"QEMU has ended; see {folder / qemu.log}"
        (folder / "ssh_config").write_text(
            f"Host board\nHostName 127.0.0.1\nPort {port}\nUser root\nIdentityFile {folder}/key\n"
            "IdentitiesOnly yes\nBatchMode yes\nStrictHostKeyChecking no\nLogLevel ERROR\n"
            "UserKnownHostsFile /dev/null\nKexAlgorithms curve25519-sha256\n"
        )
        self.meter.attach(connect(folder / "meter.sock"))
        self.ems = self.plug_in("ems")
        self.is_logged_in = False

    def cut_power(self):
        for process in reversed(self.processes):
            process.kill()
        for line in self.lines:
            line.close()
        self.processes, self.lines = [], []

    def plug_in(self, name):
        self.lines.append(connect(self.folder / f"{name}.sock"))
        return self.lines[-1]

    def wait_for_polls(self, polls):
        goal = self.meter.count + polls
        wait_for(f"{polls} polls of the meter", lambda: self.meter.count >= goal)
        return goal

    def wait_for_new_reading(self, upstream):
        number = self.wait_for_polls(2)
        wait_for("a new reading", lambda: max(upstream.values("meter", "count")) >= number)

    def wait_for_backlog_end(self):
        """The meter's newest readings nearly always wait for their batch, so those do not count."""

        def has_ended():
            status = self.status()
            return status["uplink"]["backlog"] == sum(it["waiting"] for it in status["topics"])

        wait_for("the backlog's end", has_ended)

    def run(self, script, **options):
        ssh = ["ssh", "-F", self.folder / "ssh_config", "-S", self.folder / "ssh.sock", "board"]
        if not self.is_logged_in:
            self.is_logged_in = wait_for("sshd", lambda: self.log_in(ssh))
        return run(*ssh, f"set -e; {script}", **{"input": ""} | options)

    def log_in(self, ssh):
        """One connection carries all commands: a handshake takes the board seconds."""
        master = Process("ssh", *ssh, "-MN", "-o", "ConnectTimeout=30")
        socket = self.folder / "ssh.sock"
        wait_for("ssh", lambda: socket.exists() or not master.is_running())
        self.processes.append(master)
        return socket.exists()

    def unit(self, name):
        return self.run(f"systemctl show --value --property {name} ampgate")

    def outlive_the_watchdog(self):
        """Until one process has fed the watchdog for longer than it would wait."""
        pid = self.unit("MainPID")
        started = int(self.unit("ExecMainStartTimestampMonotonic"))

        def has_passed():
            assert self.unit("MainPID") == pid, self.log()
            return int(self.unit("WatchdogTimestampMonotonic")) - started > 30e6

        wait_for("the watchdog to be fed", has_passed)

    def status(self):
        return json.loads(self.run("ampgate status --json"))

    def log(self, *options):
        return self.run(f"journalctl --unit ampgate --output cat {' '.join(options)}")

    def wait_for_log(self, words):
        wait_for(f"{words!r} in the journal", lambda: words in self.log())

    def deploy_command(self, *options, watch=5, user="root"):
        where = [f"{user}@board", "-F", self.folder / "ssh_config"]
        return [ROOT / "cross/deploy", "--watch", str(watch), *options, *where]
