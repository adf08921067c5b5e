"""Prints the readings of saved ampgate payloads, with stock protobuf and zlib.

protoc -Iproto --python_out=. proto/ampgate/v1/*.proto
PYTHONPATH=. python3 docs/decode.py CATALOG DATA...
"""

import hashlib
import json
import math
import struct
import sys
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import accumulate, chain, repeat
from pathlib import Path
from typing import Any, TypeVar

from ampgate.v1.catalog_pb2 import Catalog, Point
from ampgate.v1.data_pb2 import Batch, Envelope

PRESENT, ABSENT = 0, 1
Payload = TypeVar("Payload", Catalog, Envelope)


def parse(kind: type[Payload], payload: bytes) -> Payload:
    message = kind.FromString(payload)
    if not message.deflated:
        return message
    return kind.FromString(zlib.decompressobj(-15).decompress(message.deflated, 4 << 20))


def shortest(number: float) -> Decimal:
    """The shortest decimal that reads back as this 32-bit float."""
    digits = (f"{number:.{count}g}" for count in range(1, 10))
    return Decimal(
        next(d for d in digits if struct.unpack("f", struct.pack("f", float(d)))[0] == number)
    )


def take(point: Point, fields: dict[str, Iterator[Any]]) -> dict[str, Any]:
    """The next value, and its label if it has one."""
    if point.type == Point.TEXT:
        return {"value": next(fields["texts"])}
    if point.type in (Point.FLOAT, Point.DOUBLE):
        raw = next(fields["floats" if point.type == Point.FLOAT else "doubles"])
        if not math.isfinite(raw):
            return {"value": None}
        number, labels = shortest(raw) if point.type == Point.FLOAT else Decimal(repr(raw)), []
    else:
        raw = (next(fields["integers"]) + 2**63) % 2**64 - 2**63
        if point.type == Point.BOOLEAN:
            return {"value": raw != 0}
        number = Decimal(raw % 2**64 if point.type == Point.UNSIGNED else raw)
        number = number.scaleb(next(fields["exponents"]) if point.has_exponent else 0)
        labels = [label.text for label in point.labels if label.raw == raw]
    value = number * Decimal(point.scale or 1) + Decimal(point.offset or 0)
    return {"value": value} | ({"label": labels[0]} if labels else {})


def readings(batch: Batch, catalog: Catalog) -> Iterator[dict[str, Any]]:
    states = chain(*(repeat(entry % 4, entry // 4) for entry in batch.states), repeat(PRESENT))
    fields = {
        name: iter(getattr(batch, name)) for name in ("floats", "doubles", "texts", "exponents")
    }
    fields["integers"] = accumulate(batch.integers)

    cells: list[list[dict[str, Any]]] = [[] for _ in batch.messages]
    for index in sorted(set(batch.messages)):
        rows = [row for row, of_row in enumerate(batch.messages) if of_row == index]
        for point in catalog.messages[index].points:
            name = {"point": point.name} | ({"unit": point.unit} if point.unit else {})
            for row, state in zip(rows, states, strict=False):
                if state != ABSENT:
                    cells[row].append(
                        name | (take(point, fields) if state == PRESENT else {"value": None})
                    )

    for row, milliseconds in enumerate(accumulate(batch.times)):
        kind = catalog.messages[batch.messages[row]]
        time = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=milliseconds)
        message = {
            "time": time.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "gateway": catalog.gateway,
            "run": f"{batch.run:016x}",
            "topic": batch.topic,
            "seq": batch.first_seq + row,
            "device": kind.device,
            "message": kind.name,
        } | ({"time_trusted": False} if batch.time_untrusted else {})
        yield from (message | cell for cell in cells[row])


if __name__ == "__main__":
    saved = Path(sys.argv[1]).read_bytes()
    catalogs = {int.from_bytes(hashlib.sha256(saved).digest()[:8]): parse(Catalog, saved)}
    for path in sys.argv[2:]:
        for each in parse(Envelope, Path(path).read_bytes()).batches:
            if each.catalog not in catalogs:
                sys.exit(f"{path} needs the catalog {each.catalog:016x}")
            for reading in readings(each, catalogs[each.catalog]):
                print(json.dumps(reading, default=lambda d: int(d) if d == int(d) else float(d)))
