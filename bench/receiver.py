"""Decodes ampgate's batches of integers with stock protobuf, fast enough to check millions."""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import TypeVar

from ampgate.v1.catalog_pb2 import Catalog
from ampgate.v1.data_pb2 import Batch, Envelope

from tests.rig.broker import Publish
from tests.rig.registers import Row, pack

Payload = TypeVar("Payload", Catalog, Envelope)


def parse(kind: type[Payload], payload: bytes) -> Payload:
    message = kind.FromString(payload)
    return kind.FromString(zlib.decompress(message.deflated, -15)) if message.deflated else message


class Receiver:
    """Keeps each message of the topic "power" once."""

    def __init__(self) -> None:
        self.payload_bytes = 0
        self._catalogs: dict[int, Catalog] = {}
        self._rows: dict[str, set[tuple[int, int, Row]]] = defaultdict(set)

    def rows(self, device: str) -> list[Row]:
        return [row for _, _, row in self._rows[device]]

    def take(self, publishes: Iterable[Publish]) -> "Receiver":
        for publish in publishes:
            _, _, kind, *rest = publish.topic.split("/")
            if kind == "catalog":
                self._catalogs[int(rest[0], 16)] = parse(Catalog, publish.payload)
            elif kind == "data" and rest in ([], ["power"]):
                # With summaries, several topics may share a publish.
                batches = [
                    it for it in parse(Envelope, publish.payload).batches if it.topic == "power"
                ]
                self.payload_bytes += len(publish.payload) if batches else 0
                for batch in batches:
                    self._take_batch(batch)
        return self

    def _take_batch(self, batch: Batch) -> None:
        cells, start = list(accumulate(batch.integers)), 0
        numbers = defaultdict(list)
        for number, index in enumerate(batch.messages, batch.first_seq):
            numbers[index].append(number)
        for index, of_index in sorted(numbers.items()):
            message = self._catalogs[batch.catalog].messages[index]
            end = start + len(of_index) * len(message.points)
            for at, number in enumerate(of_index):
                row = pack(cells[start + at : end : len(of_index)])
                # With the row in the key, a repeat that differs from the original is seen.
                self._rows[message.device].add((batch.run, number, row))
            start = end
