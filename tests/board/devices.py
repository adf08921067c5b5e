"""The devices at the far ends of the board's serial lines."""

import contextlib
import socket
import struct
import threading


def connect(path):
    line = socket.socket(socket.AF_UNIX)
    line.connect(str(path))
    return line


def with_crc(data):
    crc = 0xFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0xA001 if crc & 1 else 0)
    return data + struct.pack("<H", crc)


def alarm_frame(code):
    return b"\xaa\x55" + with_crc(struct.pack("<BBBH", 0x0F, code, 2, code))


class Meter:
    """A Modbus unit that answers each poll with the next number. The gateway sets the pace, so a
    count of answers measures the board's own time, however busy this machine is."""

    REQUEST = with_crc(bytes([1, 3, 0, 0, 0, 2]))

    def __init__(self):
        self.count = 0

    def attach(self, line):
        threading.Thread(target=self.serve, args=[line], daemon=True).start()

    def serve(self, line):
        heard = b""
        with line, contextlib.suppress(ConnectionError):
            while data := line.recv(64):
                heard += data
                if heard.endswith(self.REQUEST):
                    heard = b""
                    self.count += 1
                    line.sendall(with_crc(struct.pack(">BBBI", 1, 3, 4, self.count)))


class Inverter:
    """A Modbus unit with one holding register, at address 0. `limits` is each value that it has
    held, in order."""

    def __init__(self, line):
        self.limits = [0]
        threading.Thread(target=self.serve, args=[line], daemon=True).start()

    def serve(self, line):
        request = b""
        with contextlib.suppress(OSError):
            while byte := line.recv(1):
                request = (request + byte)[-8:]
                if request == with_crc(bytes([1, 3, 0, 0, 0, 1])):
                    line.sendall(with_crc(struct.pack(">BBBH", 1, 3, 2, self.limits[-1])))
                elif request == with_crc(bytes([1, 6, 0, 0]) + request[4:6]):
                    limit = int.from_bytes(request[4:6])
                    if limit != self.limits[-1]:
                        self.limits.append(limit)
                    line.sendall(request)


def answer_as_pylontech(line, capture):
    """Answers each request for all measurements with the capture's next reply, and any other with
    the protocol's "unknown command"."""
    replies = [it + b"\r" for it in capture.split(b"\r") if it.startswith(b"~20024600")]
    with line.makefile(newline="\r") as requests:
        for reply in replies:
            while (request := requests.readline()) != "~20024642E002FFFD09\r":
                assert request[7:9] in ("42", "44", "92"), f"{request!r} is no read command"
                refusal = f"{request[1:7]}040000".encode()
                line.sendall(b"~%s%04X\r" % (refusal, -sum(refusal) & 0xFFFF))
            line.sendall(reply)
