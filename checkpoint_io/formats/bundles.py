"""TensorFlow's own format, the tensor bundle."""

from __future__ import annotations

import functools
from collections.abc import Set

from checkpoint_io.bundle import graphs
from checkpoint_io.formats.keras_graph import is_optimizer, key_of, nodes_in_list, optimizer_nodes
from checkpoint_io.formats.labels import stored_labels
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.restore.stored_graph import read_graph
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.storage import PathLike, locate


class GraphReader(BundleReader):
    """A bundle whose object graph, if it has one, gives its tensors' names and roles."""

    _has_names = False

    def attach_names(self) -> None:
        if self._has_names:
            return
        self._has_names = True
        for key, label in stored_labels(self).items():
            if key in self.tensors:
                self.tensors[key].label = label

    @functools.cached_property
    def optimizer_keys(self) -> Set[str] | None:  # type: ignore[override]
        """The keys that the object graph reaches only through an optimizer."""
        graph = read_graph(self)
        return None if graph is None else graphs.keys_of(graph, optimizer_nodes(graph))

    def optimizer_variables(self) -> list[dict[int, str]]:
        graph = read_graph(self)
        if graph is None:
            return []
        optimizers = [number for number, node in enumerate(graph.nodes) if is_optimizer(node)]
        lists = [nodes_in_list(graph, number, "_variables") for number in optimizers]
        return [{at: key_of(graph, node) for at, node in members.items()} for members in lists]


def open_prefix(prefix: PathLike, settings: Settings) -> GraphReader:
    """Opens the bundle at exactly this prefix."""
    return GraphReader(locate(prefix, settings.storage_options), settings)
