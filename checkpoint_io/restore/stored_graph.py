"""Reads a checkpoint's object graph."""

from __future__ import annotations

from typing import Any

from checkpoint_io.bundle import graphs, protos
from checkpoint_io.bundle.entries import OBJECT_GRAPH_KEY
from checkpoint_io.errors import CorruptCheckpointError, FormatError
from checkpoint_io.restore.reader import Reader
from checkpoint_io.transfer.sources import objects
from checkpoint_io.transfer.targets import Request
from sharding_policies import geometry


def read_graph(reader: Reader, message: Any = protos.Graph) -> Any | None:
    """The object graph as a `message`, or None if the checkpoint is name-based."""
    stored = reader.tensors.get(OBJECT_GRAPH_KEY)
    if stored is None:
        return None
    try:
        if stored.dtype.name != "string" or stored.shape:
            raise FormatError("its object graph is not a string")
        encoded = objects([b""], ())
        reader.read([Request(OBJECT_GRAPH_KEY, geometry.whole(()), encoded)])
        return graphs.parse(message, encoded.item())
    except FormatError as error:
        raise CorruptCheckpointError(f"{reader.prefix} is damaged: {error}.") from None
