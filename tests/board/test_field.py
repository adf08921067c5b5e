"""Real captures, through the kernel's own drivers, to the broker."""

import json
import re
from collections import Counter

from devices import answer_as_pylontech
from support import wait_for

from tests.rig.paths import CORPUS
from tests.rig.waiting import TIMEOUT_SECONDS

MAX_RESIDENT_KIB = 7 * 1024
# cantools' names for our points.
CAN_POINTS = {
    "Battery_Charge_Voltage": "charge_voltage_limit",
    "Charge_Current_Limitation": "charge_current_limit",
    "Discharge_Current_Limitation": "discharge_current_limit",
    "SOC": "soc",
    "SOH": "soh",
    "Battery_Voltage": "voltage",
    "Battery_Current": "current",
    "Battery_Temperature": "temperature",
    "Charge_Enable": "charge_allowed",
    "Discharge_Enable": "discharge_allowed",
}


def our_name(column):
    module, name = re.fullmatch(r"m(\d)_(.*?)(?:_(?:v|c|a|ah))?", column).groups()
    if sensor := re.fullmatch(r"bms_temp|temp(\d)", name):
        name = f"temperature{int(sensor[1] or 0) + 1}"
    elif name.startswith("cell"):
        name += "_voltage"
    elif name in ("remaining", "total"):
        name += "_capacity"
    return f"module{module}_{name}"


def test_a_serial_capture_arrives_through_a_usb_adapter_that_is_plugged_in_late(board, upstream):
    header, *rows = (CORPUS / "series/pylontech-us2000-2s.csv").read_text().splitlines()
    names = [our_name(column) for column in header.split(",")[1:]]
    series = [it for row in rows for it in zip(names, map(float, row.split(",")[1:]), strict=True)]
    assert len(series) == 39_200
    assert "ttyUSB" not in board.run("cat /proc/devices")

    with board.plug_in("usb") as line:
        line.settimeout(TIMEOUT_SECONDS)
        answer_as_pylontech(line, (CORPUS / "serial/pylontech-us2000-rs485-27min.bin").read_bytes())

        def measurements():
            return [it for it in upstream.of("pylontech") if it["message"] == "measurements"]

        wait_for("the whole capture", lambda: len(measurements()) >= len(series))
    in_order = sorted(measurements(), key=lambda it: it["seq"])
    assert [(it["point"], it["value"]) for it in in_order] == series


def test_a_can_capture_arrives_through_socketcan(board, upstream):
    capture = CORPUS / "can/gpl/dyness-b4850-a.txt"
    log = ""
    for index, line in enumerate(capture.read_text().splitlines()):
        _interface, identifier, _length, *data = line.split()
        log += f"({1 + index / 500:.6f}) can1 {identifier}#{''.join(data)}\n"
    assert "restart-ms 100" in board.run("ip -details link show can0")
    board.wait_for_log("can: reading")
    # The emulated bus has no bit rate. At idle priority, the player cannot outrun the gateway.
    board.run("cat >/tmp/can.log; chrt --idle 0 canplayer -I /tmp/can.log", input=log)

    vectors = json.loads(capture.with_suffix(".expected.json").read_text())["vectors"]
    for theirs, ours in CAN_POINTS.items():
        mine = [it for it in vectors if theirs in it["value"]]
        wanted = [it["value"][theirs] for it in mine for _ in range(it["count"])]
        assert len(wanted) == 89
        wait_for(ours, lambda ours=ours: len(upstream.values("dyness", ours)) >= 89)
        assert Counter(upstream.values("dyness", ours)) == Counter(wanted), ours


def test_memory_stayed_within_the_budget_through_both(board):
    status = board.run(f"cat /proc/{board.unit('MainPID')}/status")
    kib = {name: int(value) for name, value in re.findall(r"(\w+):\s+(\d+) kB", status)}
    print(f"\nprogram: {board.run('stat -c %s /usr/bin/ampgate')} bytes")
    print(f"resident: {kib['VmRSS']} KiB, {kib['RssAnon']} of them its own; peak {kib['VmHWM']}")
    assert kib["VmHWM"] < MAX_RESIDENT_KIB


def test_can0_going_down_and_up_is_survived(board, upstream):
    pid = board.unit("MainPID")
    board.run("ip link set can0 down")
    wait_for("the warning", lambda: re.search("can://can0: .* down", board.log("--priority 4")))
    board.wait_for_polls(10)
    board.run("ip link set can0 type can bitrate 125000 restart-ms 0; systemctl enable --now can0")
    assert re.search("restart-ms 100.*bitrate 500000", board.run("ip -d -o link show can0"))

    def is_heard():
        board.run("cansend can1 355#4D006400")
        return 77 in upstream.values("dyness", "soc")

    wait_for("a frame on can0", is_heard)
    assert board.unit("MainPID") == pid


def test_bus_off_is_named_and_survived(board, upstream):
    """QEMU's controller knows no errors, but a serial adapter can tell the kernel of one."""
    adapter = board.plug_in("slcan")
    board.run("systemd-run --unit slcand slcand -F -s6 /dev/ttyS2 slcan0")
    board.run("until ip link set slcan0 up; do sleep 1; done")

    def is_heard(soc):
        adapter.sendall(b"t3554%02X006400\r" % soc)
        return soc in upstream.values("spare", "soc")

    wait_for("a frame on slcan0", lambda: is_heard(11))
    # A new run, whose first warning about this bus is not held back as a repeat.
    board.run("systemctl restart ampgate")
    pid = board.unit("MainPID")
    wait_for("a frame in the new run", lambda: is_heard(22))
    adapter.sendall(b"sb256256\r")
    board.wait_for_log("can://slcan0: the interface is bus-off")
    assert "state BUS-OFF" in board.run("ip -details link show slcan0")
    board.run("ip link set slcan0 down; ip link set slcan0 up")
    wait_for("a frame after the restart", lambda: is_heard(33))
    assert board.unit("MainPID") == pid
