"""Checks and reports what a restore has left out."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from checkpoint_io.bundle import graphs
from checkpoint_io.bundle.entries import NO_LABEL
from checkpoint_io.errors import MismatchError
from checkpoint_io.formats.keras_graph import KERAS_STATE, TRAINING_STATE, is_seed
from checkpoint_io.formats.labels import live_labels
from checkpoint_io.keras.graph import untracked
from checkpoint_io.keras.graph.loader import Loader
from checkpoint_io.keras.graph.outlines import descendants, info_of
from checkpoint_io.keras.private.layers import is_keras_variable, path_of
from checkpoint_io.keras.private.tracking import is_tf_variable
from checkpoint_io.keras.types import Layer
from checkpoint_io.pairing.report import RestoreReport
from checkpoint_io.pairing.rules import RestoreRules
from checkpoint_io.restore.object_graph import Trackable
from checkpoint_io.restore.reader import Reader
from checkpoint_io.restore.stored_graph import read_graph
from sharding_policies import log
from sharding_policies.errors import listing
from sharding_policies.tensors import TensorInfo, with_details


def unpaired_in(loader: Loader) -> list[tuple[Trackable, TensorInfo]]:
    """The unpaired objects that have values, under the keys that they would be saved with."""
    graph, bound_ids = loader.live_graph(), loader.bound_ids()
    found = [
        (obj, attribute.checkpoint_key)
        for obj, node in zip(graph.objects, graph.proto.nodes, strict=True)
        if id(obj) not in bound_ids
        for attribute in node.attributes
    ]
    tracked_count = len(graph.items)
    untracked.add_untracked(graph, loader.variable_items, with_adapted=False)
    found += [(i.owner, i.key) for i in graph.items[tracked_count:] if id(i.owner) not in bound_ids]
    labels = live_labels(graph) if found else {}
    described = []
    for obj, key in found:
        is_variable = is_tf_variable(obj) or is_keras_variable(obj)
        info = info_of(obj) if is_variable else TensorInfo(key, "string", (), nbytes=0)
        described.append((obj, labels.get(key, NO_LABEL).on(with_details(info, key=key, name=key))))
    return described


def report_of(loader: Loader) -> RestoreReport:
    """What has been loaded, renamed, cast and resized so far, and what is missing or unused."""
    return loader.matcher.report({info.key: info.name for _, info in unpaired_in(loader)})


def require_model(reader: Reader, rules: RestoreRules | None) -> None:
    """Refuses a checkpoint that holds no `model`, unless a rename may make one."""
    graph = read_graph(reader)
    if graph is None:
        raise MismatchError(f"{reader.prefix} has no object graph, so it is not a Keras model's.")
    renames = rules is not None and rules.rename is not None
    if not renames and "model" not in graphs.edges_of(graph)[0]:
        raise MismatchError(f"{reader.prefix} was not saved from a Checkpoint(model=...).")


def weights_report(report: RestoreReport) -> RestoreReport:
    """A report in which only weights count as missing or unused."""

    def is_weight(key: str) -> bool:
        others = ("optimizer/", TRAINING_STATE, "save_counter/")
        return not report.names.get(key, key).startswith(others) and not is_seed(key)

    missing, unused = (tuple(filter(is_weight, keys)) for keys in (report.missing, report.unused))
    return dataclasses.replace(report, missing=missing, unused=unused)


def require_complete(loader: Loader, weights_only: bool) -> None:
    """Refuses a restore that leaves anything out which no rule names.

    Seeds, and the slots of weights that only one side trains, may be left out. With `weights_only`,
    so may all but the weights of the root's child `model`.
    """
    graph, matcher, unpaired = loader.graph, loader.matcher, unpaired_in(loader)
    if matcher.has_refusals:
        matcher.finish()
    slots = loader.keras.slots if loader.keras else None
    optional_keys = graphs.keys_of(graph, slots.unused_slots if slots else ())
    required = [
        (obj, info)
        for obj, info in unpaired
        if matcher.selects(info)
        and not is_seed(info.key)
        and not (slots and id(obj) in slots.new_slots)
    ]
    if weights_only:
        model = loader.objects[0].model
        weights = {id(obj) for obj in descendants(model)}
        required = [(obj, info) for obj, info in required if id(obj) in weights]
        starts = [c.node_id for c in graph.nodes[0].children if c.local_name == "model"]
        inside = {n for start in starts for n in graphs.reachable(graph, start, bool)}
        beside = set(range(len(graph.nodes))) - inside
        optional_keys |= graphs.keys_of(graph, beside | loader.optimizer_nodes)
    report = matcher.report({info.key: info.name for _, info in required})
    new_keys = {tensor.key: key for key, tensor in matcher.available.items()}
    unused = tuple(
        key
        for key in report.unused
        if key in new_keys and new_keys[key] not in optional_keys
        if not key.startswith(TRAINING_STATE) and not is_seed(key)
        if not weights_only or KERAS_STATE not in key or new_keys[key].startswith("model/")
    )
    if not matcher.skip_mismatch and (required or unused or report.mismatched):
        missing = tuple(info.key for _, info in required)
        raise MismatchError(
            [
                f"The model is not the one in {loader.reader.prefix}, and nothing was restored.",
                *str(dataclasses.replace(report, missing=missing, unused=unused)).splitlines(),
                "To load what does match, pass options with RestoreRules(skip_mismatch=True), or "
                "name what to leave out with exclude=. A new run needs another folder.",
            ]
        )


def warn_of_random_weights(loader: Loader, layers: Sequence[Layer]) -> None:
    """Warns of the weights of paired layers that got no value, unless a rule leaves them out."""
    bound_ids, seen = loader.bound_ids(), set[int]()
    unrestored: dict[str, None] = {}
    for layer in layers:
        if id(layer) in seen:
            continue
        for obj in descendants(layer, seen):
            seen.add(id(obj))
            is_weight = is_tf_variable(obj) or is_keras_variable(obj)
            if is_weight and id(obj) not in bound_ids and loader.matcher.selects(info_of(obj)):
                unrestored[path_of(obj)] = None
    if unrestored:
        names = listing(list(unrestored), 20)
        log.warning("The checkpoint has no values for the Keras weights %s.", names)
