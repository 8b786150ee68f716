"""An object graph made to fit a checkpoint that is matched by key: renamed, or from TF1."""

from __future__ import annotations

from typing import Any

from checkpoint_io.bundle import graphs
from checkpoint_io.bundle.entries import OBJECT_GRAPH_KEY
from checkpoint_io.formats.keras_graph import KERAS_STATE
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.restore.object_graph import VALUE, VALUE_SUFFIX, ObjectGraph
from sharding_policies.errors import printable


def graph_by_keys(graph: ObjectGraph, matcher: Matcher) -> tuple[Any, dict[str, str]]:
    """Makes the graph that the checkpoint would have if these objects had saved its keys.

    Objects whose values are not there are cut off, and keys that nothing takes are hung on the
    root, so that the status assertions work as usual. A variable whose own key is not there is
    looked for under its path and then its name, as TF1 saved it; those finds are returned too.
    """
    proto, aliases, absent, used = graph.proto, {}, set(), {OBJECT_GRAPH_KEY}
    for number, (obj, node) in enumerate(zip(graph.objects, proto.nodes, strict=True)):
        for attribute in node.attributes:
            key = attribute.checkpoint_key
            if key not in matcher.available and attribute.name == VALUE:
                names = (
                    key.removesuffix(VALUE_SUFFIX),
                    getattr(obj, "path", ""),
                    attribute.full_name,
                )
                key = next((name for name in names if name and name in matcher.available), key)
                aliases[attribute.checkpoint_key] = key
            if key in matcher.available:
                used.add(key)
            else:
                absent.add(number)
    graphs.cut_off(proto, absent)
    for key in matcher.available:
        if key not in used and KERAS_STATE not in key:
            proto.nodes[0].children.add(node_id=len(proto.nodes), local_name=f"<{printable(key)}>")
            proto.nodes.add().attributes.add(name=VALUE, checkpoint_key=printable(key))
    return proto, aliases
