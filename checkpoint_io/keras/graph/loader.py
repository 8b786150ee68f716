"""The pairing of live objects with a stored object graph, as far as every backend shares it."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from checkpoint_io.formats.bundles import open_prefix
from checkpoint_io.formats.graph_edits import graph_by_keys
from checkpoint_io.formats.keras_graph import leads_to_optimizer, optimizer_nodes, retired
from checkpoint_io.keras.graph.matching import KerasMatcher, follow_renames, is_keras_object
from checkpoint_io.keras.graph.outlines import SavedLayers
from checkpoint_io.keras.private.layers import is_any_keras_layer
from checkpoint_io.options import CheckpointOptions
from checkpoint_io.restore.filling import fill_live
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.restore.object_graph import Item, ObjectGraph
from checkpoint_io.restore.reader import Reader
from checkpoint_io.restore.stored_graph import read_graph
from checkpoint_io.runtime import background
from checkpoint_io.transfer.targets import Target


class Loader(abc.ABC):
    """One restore of one checkpoint. A backend follows the stored edges, and makes the targets.

    Attributes:
        graph: The stored graph, edited to fit the rules and the present layers.
        objects: What has been paired with each of its nodes so far.
    """

    graph: Any
    objects: Mapping[int, Any]

    def __init__(self, matcher: Matcher, options: CheckpointOptions) -> None:
        self.matcher = matcher
        self._options = options
        self._aliases: Mapping[str, str] = {}
        self._gathering = True
        self._targets: list[Target] = []
        self._weights_only = False
        self._keras: Callable[[], KerasMatcher] | None = None
        self.keras: KerasMatcher | None = None

    @property
    def reader(self) -> Reader:
        """The checkpoint."""
        return self.matcher.reader

    @abc.abstractmethod
    def gather(self, checkpoint: Any, weights_only: bool) -> Any:
        """Pairs a checkpoint's objects with nodes, and returns the status. No value changes.

        `weights_only` leaves out optimizers.
        """

    @abc.abstractmethod
    def withdraw(self) -> None:
        """Cancels the deferred restores."""

    @abc.abstractmethod
    def present(self) -> ObjectGraph:
        """The graph that a save of the objects would walk now."""

    @abc.abstractmethod
    def variable_items(self, key: str, variable: Any) -> list[Item]:
        """What a save would have for a variable outside that graph."""

    @abc.abstractmethod
    def has_own_values(self, obj: Any) -> bool:
        """Whether an object of that graph, other than a variable, saves tensors."""

    @abc.abstractmethod
    def bind(self, number: int, obj: Any) -> None:
        """Pairs an object with a node, and what is under the one with what is under the other."""

    @abc.abstractmethod
    def claim(self, variables: Mapping[str, Any]) -> None:
        """Pairs Keras variables with keys."""

    @abc.abstractmethod
    def go_on(self) -> None:
        """Restores what has been made since, unless the restore was refused."""

    def _open_graph(self, message: Any, weights_only: bool) -> None:
        reader, rules = self.reader, self._options.rules
        proto = read_graph(reader, message)
        new_keys: Mapping[str, str] | None = {}
        saved = None
        if proto is not None:
            by_text = rules is not None and isinstance(rules.rename, Mapping)
            saved = functools.cache(
                lambda: SavedLayers(proto, reader, rules._rename if rules and by_text else str)
            )
        if proto is not None and rules is not None and rules.rename is not None:
            new_keys = None
            if saved is not None and any(map(is_any_keras_layer, self.present().objects)):
                saved()
                new_keys = follow_renames(proto, reader, rules)
        if proto is None or new_keys is None:
            saved = None
            proto, self._aliases = graph_by_keys(self.present(), self.matcher)
        self.graph, self._weights_only = proto, weights_only
        self.optimizer_nodes = optimizer_nodes(proto) if weights_only else set()
        if saved is not None:
            self._keras = lambda: KerasMatcher(self, saved(), new_keys or {})

    def bound(self) -> set[int]:
        """The ids of the objects that have a partner."""
        return self.keras.binder.bound() if self.keras else set(map(id, self.objects.values()))

    def visit(self, number: int, obj: Any) -> None:
        """Lets the Keras matcher see an object, from the first Keras object on."""
        if self.keras is None and self._keras is not None and is_keras_object(obj):
            self.keras = self._keras()
        if self.keras is not None:
            self.keras.visit(number, obj)
        for child in self.graph.nodes[number].children if self._weights_only else ():
            if leads_to_optimizer(self.graph, child):
                child.local_name = retired(child.local_name)

    def add_targets(self, targets: Iterable[Target]) -> None:
        """Has more targets filled along with the next."""
        self._targets += targets

    def take_targets(self) -> Sequence[Target]:
        """The targets gathered so far. Those that are found later are restored at once."""
        targets, self._targets, self._gathering = self._targets, [], False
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

    def _refresh(self) -> None:
        """Like stock TensorFlow, a deferred restore reads what is at the prefix by then."""
        if not self._gathering and not self._targets:
            background.wait()
            if not self.reader.is_current():
                reader = open_prefix(self.reader.prefix, self.reader.settings)
                self.matcher = Matcher(reader, self._options.rules)
