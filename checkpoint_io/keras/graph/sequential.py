"""Lets a sequential model of Keras 3 take the layers of a functional one, and the other way round.

A sequential model holds its layers in a functional model of its own, so they lie one edge deeper.
"""

from __future__ import annotations

from typing import Any

from checkpoint_io.formats.keras_graph import retired
from checkpoint_io.keras.private.layers import inherits_from, is_keras3_layer

_INNER, _STEPS = "_functional", "_operations"


def match_depth(graph: Any, number: int, model: Any) -> None:
    """Moves the list of a saved model's layers to the depth where the present model has its own."""
    if not is_keras3_layer(model):
        return
    node = graph.nodes[number]
    edges = {child.local_name: child for child in node.children}
    if _INNER in edges and _STEPS not in edges and inherits_from(model, "Functional"):
        inner = graph.nodes[edges[_INNER].node_id]
        node.children.extend(child for child in inner.children if child.local_name == _STEPS)
        edges[_INNER].local_name = retired(_INNER)
    elif _STEPS in edges and _INNER not in edges and inherits_from(model, "Sequential"):
        graph.nodes.add().children.append(edges[_STEPS])
        node.children.add(local_name=_INNER, node_id=len(graph.nodes) - 1)
        edges[_STEPS].local_name = retired(_STEPS)
