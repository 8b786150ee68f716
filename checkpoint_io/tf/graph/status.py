"""The status that a restore returns."""

from __future__ import annotations

from absl import logging

from checkpoint_io.keras.private.layers import is_layer, own_state
from checkpoint_io.keras.stored_graph import is_seed
from checkpoint_io.restore.report import RestoreReport
from checkpoint_io.tf.graph import keras_state
from checkpoint_io.tf.graph.object_graph import walk
from checkpoint_io.tf.private import internals
from checkpoint_io.tf.private.checkpoints import coordinator_of, view_of
from sharding_policies.errors import listing, printable


class LoadStatus(internals.CheckpointLoadStatus):  # type: ignore[misc]
    """TensorFlow's status object, with a report."""

    @property
    def report(self) -> RestoreReport:
        """What has been loaded, renamed, cast and resized so far, and what is missing or unused."""
        graph = walk(view_of(self))
        bound = bound_objects(self)
        unbound = [
            attribute.checkpoint_key
            for obj, node in zip(graph.objects, graph.proto.nodes, strict=True)
            if id(obj) not in bound
            for attribute in node.attributes
        ]
        in_graph = len(graph.items)
        keras_state.add_missed(graph)
        unbound += [item.key for item in graph.items[in_graph:] if id(item.owner) not in bound]
        report: RestoreReport = coordinator_of(self).loader.matcher.report(unbound)
        return report


def bound_objects(status: LoadStatus) -> set[int]:
    """The ids of the objects that have been matched."""
    objects = coordinator_of(status).object_by_proto_id.values()
    return {*map(id, objects), *coordinator_of(status).loader.keras_extras}


def warn_of_random_weights(status: LoadStatus) -> None:
    """The status assertions cannot see Keras 3 weights that are outside the graph."""
    layers = filter(is_layer, coordinator_of(status).object_by_proto_id.values())
    bound = bound_objects(status)
    left = {
        variable.path: None
        for layer in layers
        for name, variable in own_state(layer, bound)
        if id(variable) not in bound and not is_seed(name)
    }
    if left:
        names = printable(listing(list(left)))
        logging.warning("The checkpoint has no values for the Keras weights %s.", names)
