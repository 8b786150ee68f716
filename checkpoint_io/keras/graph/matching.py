"""The Keras part of one restore: it redirects the graph's edges, and finishes layers."""

from __future__ import annotations

from collections.abc import Callable

from checkpoint_io.keras.graph.binding import Binder
from checkpoint_io.keras.graph.layers import LayerMatcher
from checkpoint_io.keras.graph.outlines import SavedLayers
from checkpoint_io.keras.graph.slots import SlotMatcher
from checkpoint_io.keras.private.derived import refresh, retrace, set_adapted_state
from checkpoint_io.keras.private.layers import is_any_keras_layer
from checkpoint_io.keras.private.optimizers import has_listed_slots
from checkpoint_io.keras.types import Layer
from checkpoint_io.restore.object_graph import GraphProto, Trackable
from sharding_policies import log
from sharding_policies.errors import listing


class KerasMatcher:
    """Pairs the layers and optimizer slots of one restore by more than their position."""

    def __init__(
        self,
        graph: GraphProto,
        binder: Binder,
        saved: SavedLayers,
        restore_new_objects: Callable[[], None],
    ) -> None:
        self.binder, self._restore_new_objects = binder, restore_new_objects
        self._layers = LayerMatcher(graph, saved, binder)
        self.slots = SlotMatcher(graph, binder, self._on_optimizer_built)
        self._has_remaining = False

    @property
    def layers(self) -> list[Layer]:
        """The layers that have been paired, and still exist."""
        return [layer for reference in self._layers.layers if (layer := reference()) is not None]

    def visit(self, node_id: int, obj: Trackable) -> None:
        """Edits the edges of a node that has just been paired, before they are followed."""
        self._layers.visit(node_id, obj)
        self.slots.visit(node_id, obj)
        self._has_remaining = (
            self._has_remaining or is_any_keras_layer(obj) or has_listed_slots(obj)
        )

    def pair_remaining(self) -> None:
        """Pairs the state that the graph's edges do not reach, once they have been followed."""
        if self._has_remaining:
            self._has_remaining = False
            self._layers.pair_remaining()
            self.slots.pair_remaining(self.layers)

    def _on_optimizer_built(self) -> None:
        self._has_remaining = True
        self._restore_new_objects()

    def finish(self) -> None:
        """Sets vocabularies, and recomputes what layers derive from their new weights."""
        adapted, self.binder.adapted = self.binder.adapted, []
        changes = [
            set_adapted_state(layer, {name: target.array for name, target in targets.items()})
            for layer, targets in adapted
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
