"""The Keras part of one restore: it steers TensorFlow's matching, and finishes layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from checkpoint_io.bundle.entries import OBJECT_GRAPH_KEY
from checkpoint_io.formats.graph_edits import keeps_endings, move_nodes
from checkpoint_io.keras.graph.binding import Binder
from checkpoint_io.keras.graph.layers import LayerMatcher
from checkpoint_io.keras.graph.outlines import SavedLayers
from checkpoint_io.keras.graph.slots import SlotMatcher
from checkpoint_io.keras.private.derived import put_extras, refresh, retrace
from checkpoint_io.keras.private.layers import is_any_keras_layer
from checkpoint_io.keras.private.optimizers import has_listed_slots
from checkpoint_io.pairing.rules import RestoreRules
from checkpoint_io.restore.reader import Reader
from sharding_policies import log
from sharding_policies.errors import listing


class KerasMatcher:
    """It does nothing until TensorFlow reaches a Keras object."""

    def __init__(self, loader: Any, saved: SavedLayers, new_keys: Mapping[str, str]) -> None:
        self._loader, self._graph = loader, loader.graph
        self.binder = Binder(loader, new_keys)
        self._layers = LayerMatcher(self._graph, saved, self.binder)
        self.slots = SlotMatcher(self._graph, self.binder, self._settle_later)
        self._is_due = False

    @property
    def layers(self) -> list[Any]:
        """The layers that have been paired, and still exist."""
        return [layer for reference in self._layers.layers if (layer := reference()) is not None]

    def visit(self, number: int, obj: Any) -> None:
        """Takes an object that TensorFlow has just paired with a node, before it goes on."""
        self._layers.visit(number, obj)
        self.slots.visit(number, obj)
        self._is_due = self._is_due or is_any_keras_layer(obj) or has_listed_slots(obj)

    def settle(self) -> None:
        """Pairs what TensorFlow has not, once it has done what it can."""
        if self._is_due:
            self._is_due = False
            self._layers.settle()
            self.slots.settle(self.layers)

    def _settle_later(self) -> None:
        self._is_due = True
        self._loader.go_on()

    def finish(self) -> None:
        """Hands over vocabularies, and recomputes what layers derive from their new weights."""
        extras, self.binder.extras = self.binder.extras, []
        changes = [
            put_extras(layer, {n: t.array for n, t in read.items()}) for layer, read in extras
        ]
        layers = self.layers
        if any([*changes, *map(refresh, layers)]):
            for layer in layers:
                retrace(layer)
        if names := listing(self.binder.unadapted):
            self.binder.unadapted = []
            log.warning(
                "The checkpoint has no vocabulary or bins for %s, which keep their own.", names
            )


def follow_renames(graph: Any, reader: Reader, rules: RestoreRules) -> dict[str, str] | None:
    """Edits a graph for the rules' renames, and gives the new keys. None if it cannot follow."""
    reader.attach_names()
    tensors = {key: t for key, t in reader.tensors.items() if key != OBJECT_GRAPH_KEY}
    new_keys = {key: rules._rename(key) for key, t in tensors.items() if rules._selects(t.info())}
    if not keeps_endings(new_keys):
        return None
    places = dict(new_keys)
    if isinstance(rules.rename, Mapping):  # A function may expect nothing but real keys.
        plain = (tensors[key].label.plain_key for key in new_keys)
        places |= {key: rules._rename(key) for key in plain if key}
    move_nodes(graph, places)
    for node in graph.nodes:
        for attribute in node.attributes:
            attribute.checkpoint_key = new_keys.get(
                attribute.checkpoint_key, attribute.checkpoint_key
            )
    return new_keys


def is_keras_object(obj: Any) -> bool:
    """Whether an object is a layer, a list with one, or an optimizer that lists its slots."""
    members = obj if isinstance(obj, list | tuple) else [obj]
    return any(map(is_any_keras_layer, members)) or has_listed_slots(obj)
