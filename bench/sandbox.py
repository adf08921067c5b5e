"""Runs a workload with a loopback, a process table and a file system of its own."""

import io
import os
import pickle
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from bench.figure import Figure, Figures
from bench.paths import OUTPUT

# Takes the share of its full length to run for.
Workload = Callable[[float], Figures]


def can_mount() -> bool:
    return os.geteuid() == 0 and Path("/dev/loop-control").exists()


def file_system() -> str:
    if can_mount():
        return "an ext4 of its own with a journal, on a loop device"
    kind = subprocess.check_output(["findmnt", "-no", "FSTYPE", "-T", OUTPUT], text=True)
    return f"the build folder's {kind.strip()}"


def run(
    name: str, workload: Workload, length: float, wants_disk: bool, limit_seconds: float
) -> list[Figure]:
    """A workload that breaks or hangs gives its figures so far, and one more that is missed."""
    logs = OUTPUT / "logs" / name
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    # When the first process of a PID namespace ends, the kernel ends all that it started.
    unshare = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    if os.geteuid() != 0:
        unshare.append("--map-root-user")
    try:
        with tempfile.TemporaryDirectory(dir=OUTPUT, ignore_cleanup_errors=True) as folder:
            output = subprocess.check_output(
                [*unshare, sys.executable, "-m", __name__],
                input=pickle.dumps((workload, length, logs, wants_disk and can_mount())),
                cwd=folder,
                timeout=limit_seconds,
            )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        print(f"{name} broke: {error} Its logs are in {logs}", file=sys.stderr)
        return [*unpickle(error.output or b""), broken(name)]
    return list(unpickle(output))


def broken(name: str) -> Figure:
    return Figure(f"The workload {name}, which broke", float("nan"))


def unpickle(output: bytes) -> Figures:
    stream = io.BytesIO(output)
    while stream.tell() < len(output):
        yield pickle.load(stream)


def require_isolation() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("this network namespace has more than a loopback")


def enter_own_file_system() -> None:
    """On a shared one, a sync is charged with what other programs have left to write."""
    Path("disk").mkdir()
    Path("image").touch()
    subprocess.run(["mkfs.ext4", "-q", "-b", "4096", "image", "2G"], check=True, stdout=sys.stderr)
    subprocess.run(["mount", "-o", "loop,noinit_itable", "image", "disk"], check=True)
    os.chdir("disk")


def main() -> None:
    workload, length, logs, may_mount = pickle.load(sys.stdin.buffer)
    require_isolation()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 16_384), most_files))
    if may_mount:
        enter_own_file_system()
    Path("logs").symlink_to(logs)
    for figure in workload(length):
        pickle.dump(figure, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
