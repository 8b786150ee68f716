"""The part of restoring an object graph that all backends share."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from checkpoint_io.formats.bundles import open_prefix
from checkpoint_io.formats.graph_edits import follow_renames, graph_by_keys
from checkpoint_io.formats.keras_graph import disabled_edge, leads_to_optimizer, optimizer_nodes
from checkpoint_io.keras.graph.binding import Binder
from checkpoint_io.keras.graph.matching import KerasMatcher
from checkpoint_io.keras.graph.outlines import SavedLayers
from checkpoint_io.keras.private.layers import is_any_keras_layer
from checkpoint_io.keras.private.optimizers import has_listed_slots
from checkpoint_io.keras.types import AnyCheckpoint, Status, Variable
from checkpoint_io.options import CheckpointOptions
from checkpoint_io.restore.filling import fill_live
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.restore.object_graph import GraphProto, Item, ObjectGraph, Trackable
from checkpoint_io.restore.reader import Reader
from checkpoint_io.restore.stored_graph import read_graph
from checkpoint_io.runtime import background
from checkpoint_io.transfer.targets import Target


class Loader(abc.ABC):
    """One restore of one checkpoint. A backend follows the stored edges, and makes the targets.

    Attributes:
        graph: The stored graph, edited to fit the rules and the live layers.
        objects: The object that each of its nodes has been paired with so far.
        keras: The matcher of layers and slots. None until a Keras object is reached.
    """

    graph: GraphProto
    objects: Mapping[int, Trackable]

    def __init__(self, matcher: Matcher, options: CheckpointOptions) -> None:
        self.matcher = matcher
        self._options = options
        self._aliases: Mapping[str, str] = {}
        self._is_first_pass = True
        self._targets: list[Target] = []
        self._weights_only = False
        self._new_keras_matcher: Callable[[], KerasMatcher] | None = None
        self.keras: KerasMatcher | None = None

    @property
    def reader(self) -> Reader:
        """The checkpoint."""
        return self.matcher.reader

    @abc.abstractmethod
    def pair_objects(self, checkpoint: AnyCheckpoint, weights_only: bool) -> Status:
        """Pairs a checkpoint's objects with nodes, and returns the status. No value changes.

        `weights_only` leaves out optimizers.
        """

    @abc.abstractmethod
    def cancel_deferred(self) -> None:
        """Cancels the deferred restores."""

    @abc.abstractmethod
    def live_graph(self) -> ObjectGraph:
        """The graph that a save of the live objects would walk."""

    @abc.abstractmethod
    def variable_items(self, key: str, variable: Variable) -> list[Item]:
        """The items that a save would have for a variable outside the graph."""

    @abc.abstractmethod
    def has_own_values(self, obj: Trackable) -> bool:
        """Whether an object other than a variable saves tensors."""

    @abc.abstractmethod
    def bind(self, node_id: int, obj: Trackable) -> None:
        """Pairs an object with a node, and the object's descendants with the node's."""

    @abc.abstractmethod
    def bind_keys(self, variables: Mapping[str, Variable]) -> None:
        """Pairs Keras variables with keys."""

    @abc.abstractmethod
    def restore_new_objects(self) -> None:
        """Restores the objects made since the restore, unless it was cancelled."""

    def _open_graph(self, message: type[GraphProto], weights_only: bool) -> None:
        """Reads the stored graph as a `message`, and edits it to follow the rules' renames."""
        reader, rules = self.reader, self._options.rules
        proto = read_graph(reader, message)
        new_keys: Mapping[str, str] | None = {}
        saved = None
        if proto is not None:
            rename = rules._rename if rules and isinstance(rules.rename, Mapping) else str
            saved = functools.cache(functools.partial(SavedLayers, proto, reader, rename))
            if rules is not None and rules.rename is not None:
                new_keys = None
                if any(map(is_any_keras_layer, self.live_graph().objects)):
                    saved()  # It must see the keys before they are renamed.
                    new_keys = follow_renames(proto, reader, rules)
        if proto is None or new_keys is None:
            saved = None
            proto, self._aliases = graph_by_keys(self.live_graph(), self.matcher)
        self.graph, self._weights_only = proto, weights_only
        self.optimizer_nodes = optimizer_nodes(proto) if weights_only else set()
        if saved is not None:
            self._new_keras_matcher = lambda: KerasMatcher(
                proto, Binder(self, new_keys or {}), saved(), self.restore_new_objects
            )

    def bound_ids(self) -> set[int]:
        """The ids of the objects that have been paired."""
        return self.keras.binder.bound_ids() if self.keras else set(map(id, self.objects.values()))

    def visit(self, node_id: int, obj: Trackable) -> None:
        """Shows a newly paired object to the Keras matcher, which the first Keras object starts."""
        if self.keras is None and self._new_keras_matcher is not None and _is_keras_object(obj):
            self.keras = self._new_keras_matcher()
        if self.keras is not None:
            self.keras.visit(node_id, obj)
        if self._weights_only:
            for child in self.graph.nodes[node_id].children:
                if leads_to_optimizer(self.graph, child):
                    child.local_name = disabled_edge(child.local_name)

    def add_targets(self, targets: Iterable[Target]) -> None:
        """Adds targets to the next batch that is filled."""
        self._targets += targets

    def take_targets(self) -> Sequence[Target]:
        """Removes and returns the targets so far. Later ones are restored as they are found."""
        targets, self._targets, self._is_first_pass = self._targets, [], False
        return targets

    def filling(self) -> contextlib.AbstractContextManager[object]:
        """The context that targets are filled in."""
        return contextlib.nullcontext()

    def finish(self) -> None:
        """Has layers derive their other state from the new values."""
        if self.keras is not None:
            self.keras.finish()

    def _restore_deferred(self) -> None:
        targets = self.take_targets()
        self.matcher.finish()
        with self.filling():
            fill_live(self.reader, targets)
        self.finish()

    def _reopen_if_replaced(self) -> None:
        """Reopens a replaced checkpoint: like stock's, a deferred restore reads the current one."""
        if not self._is_first_pass and not self._targets:
            background.wait()
            if not self.reader.is_current():
                reader = open_prefix(self.reader.prefix, self.reader.settings)
                self.matcher = Matcher(reader, self._options.rules)


def _is_keras_object(obj: Trackable) -> bool:
    """Whether an object is a layer, a list with one, or an optimizer that lists its slots."""
    members = obj if isinstance(obj, list | tuple) else [obj]
    return any(map(is_any_keras_layer, members)) or has_listed_slots(obj)
