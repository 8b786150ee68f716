"""Gives each slot of a Keras optimizer the values of its own weight's slot.

Such an optimizer lists its slots, and the weights that it trains, by position. TensorFlow is kept
from following those lists, since positions change with what is frozen.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from checkpoint_io.formats.keras_graph import (
    disabled_edge,
    full_name,
    is_optimizer,
    key_of,
    nodes_in_list,
    owners_by_name,
    plain_paths,
    slot_kind,
    slot_owners,
)
from checkpoint_io.keras.graph.binding import Binder
from checkpoint_io.keras.graph.outlines import descendants, info_of
from checkpoint_io.keras.private.layers import layers_within, own_variables, path_of
from checkpoint_io.keras.private.optimizers import (
    after_build,
    has_listed_slots,
    is_built,
    owners_in,
    trained_by,
    variables_in,
)
from checkpoint_io.keras.types import Layer, Optimizer
from checkpoint_io.pairing.alignment import Aligner, LayerSummary
from checkpoint_io.restore.object_graph import GraphProto, Trackable
from sharding_policies import log
from sharding_policies.errors import listing

_NUMBER = re.compile(r"_[0-9]+(?=[_/]|$)")


class _SavedOptimizer(NamedTuple):
    """The nodes of a saved optimizer: its variables, each slot's weight, and its weights."""

    variables: Sequence[int]
    owners: Mapping[int, int]
    trained: Sequence[int]


class SlotMatcher:
    """Pairs the optimizer slots of one restore.

    Attributes:
        new_slots: The ids of the live slots whose weights were not trained when they were saved.
        unused_slots: The nodes of the saved slots whose weights the live optimizer does not train.
    """

    def __init__(self, graph: GraphProto, binder: Binder, on_built: Callable[[], None]) -> None:
        self._graph, self._binder, self._on_built = graph, binder, on_built
        self._waiting: list[tuple[int, Optimizer]] = []
        self._saved = {
            node_id: _SavedOptimizer(
                list(nodes_in_list(graph, node_id, "_variables").values()),
                slot_owners(graph, node_id),
                list(nodes_in_list(graph, node_id, "_trainable_variables").values()),
            )
            for node_id, node in enumerate(graph.nodes)
            if node.children and is_optimizer(node)
        }
        # Stock TensorFlow reaches the weights of a layer in a list only through the optimizer.
        reached = plain_paths(graph) if self._saved else {}
        trained = (n for saved in self._saved.values() for n in saved.trained if n not in reached)
        self._unreached = list(dict.fromkeys(trained))
        self.new_slots: set[int] = set()
        self.unused_slots: set[int] = set()

    def visit(self, node_id: int, obj: Trackable) -> None:
        """Disables the positional edges of a newly paired optimizer, and queues it."""
        if node_id not in self._saved or not has_listed_slots(obj):
            return
        listed = {*self._saved[node_id].variables, *self._saved[node_id].trained}
        for child in self._graph.nodes[node_id].children:
            inside = {edge.node_id for edge in self._graph.nodes[child.node_id].children}
            if inside & listed and child.node_id not in self._saved:
                child.local_name = disabled_edge(child.local_name)
        self._waiting.append((node_id, obj))
        if not is_built(obj):
            optimizer = weakref.ref(obj)

            def queue_again() -> None:
                self._waiting.append((node_id, optimizer()))
                self._on_built()

            after_build(obj, queue_again)

    def pair_remaining(self, layers: Sequence[Layer]) -> None:
        """Pairs slots, once weights have been paired."""
        waiting, self._waiting = self._waiting, []
        unreached = [node_id for node_id in self._unreached if not self._binder.is_taken(node_id)]
        if unreached:
            self._pair_unreached_weights(unreached, layers, [optimizer for _, optimizer in waiting])
        for node_id, optimizer in waiting:
            self._pair_slots(self._saved[node_id], optimizer)

    def _pair_unreached_weights(
        self, unreached: list[int], layers: Sequence[Layer], optimizers: list[Optimizer]
    ) -> None:
        """Pairs the saved weights that the graph reaches only through an optimizer."""
        bound_ids = self._binder.bound_ids()
        inside = (inner for layer in layers for _, inner in layers_within(layer, bound_ids))
        by_place = (item for layer in inside for item in own_variables(layer).items())
        found = [variable for place, variable in by_place if place.startswith("weight")]
        found += [variable for optimizer in optimizers for variable in trained_by(optimizer)]
        weights = list({id(v): v for v in found if id(v) not in bound_ids}.values())
        # Often only the names of its slots show what a saved weight was called.
        slots = dict(pair for saved in self._saved.values() for pair in saved.owners.items())
        paths = [(i, path_of(weight)) for i, weight in enumerate(weights)]
        named = owners_by_name({slot: full_name(self._graph, slot) for slot in slots}, paths)
        pairs = {i: slots[slot] for slot, i in named.items() if slots[slot] in unreached}
        if sorted(pairs.values()) != sorted(unreached):
            shapes = [self._binder.shape_at(key_of(self._graph, node_id)) for node_id in unreached]
            aligner = Aligner(
                [LayerSummary("", (), (str(shape),)) for shape in shapes],
                [LayerSummary("", (), (str(tuple(weight.shape)),)) for weight in weights],
                (),
            )
            pairs = {i: unreached[other] for i, other in aligner.pairs.items()}
            ambiguous = [weights[i] for i in sorted(aligner.ambiguous)]
            if names := [path_of(v) for v in ambiguous if self._binder.matcher.selects(info_of(v))]:
                problem = (
                    "ambiguous, since stock TensorFlow saved only some of the layers in a list"
                )
                self._binder.matcher.refuse(
                    listing(names), f"{problem}. RestoreRules(exclude=...) skips them"
                )
        for i, node_id in pairs.items():
            self._binder.bind(node_id, weights[i])

    def _pair_slots(self, saved: _SavedOptimizer, optimizer: Optimizer) -> None:
        objects, variables = self._binder.objects(), variables_in(optimizer)
        # A weight that has been tied since has several nodes, and the values of the first.
        nodes = {id(obj): node_id for node_id, obj in reversed(objects.items())}
        owners = owners_in(optimizer, objects.values())
        candidates: dict[tuple[int | None, str], list[int]] = {}
        for node_id in saved.variables:
            owner = saved.owners.get(node_id)
            name = "" if owner is None else full_name(self._graph, owner)
            kind = slot_kind(full_name(self._graph, node_id), name)
            candidates.setdefault((owner, kind), []).append(node_id)
        pairs = {}
        for i, variable in enumerate(variables):
            weight = owners.get(id(variable))
            owner, name = None, ""
            if weight is not None:
                owner, name = nodes.get(id(weight), -1), path_of(weight)
            if found := candidates.get((owner, slot_kind(path_of(variable), name))):
                pairs[i] = found.pop(0)
        unknown = [
            node_id for (owner, _), left in candidates.items() if owner is None for node_id in left
        ]
        same_order = len(variables) == len(saved.variables) and all(
            saved.variables[i] == node_id for i, node_id in pairs.items()
        )
        if same_order:  # The checkpoint does not say whose these are, but nothing else has moved.
            pairs |= {i: n for i, n in enumerate(saved.variables) if n in unknown}
        self._pair_ownerless(saved, optimizer, pairs, same_order)
        for i, node_id in pairs.items():
            if id(variables[i]) not in nodes:
                self._binder.bind(node_id, variables[i])
        # Plain SGD trains weights and has no slots, so slots alone do not tell what is frozen.
        trained = {nodes.get(id(weight)) for weight in [*owners.values(), *trained_by(optimizer)]}
        was_trained = {*saved.owners.values(), *saved.trained}
        self.unused_slots |= {slot for slot, owner in saved.owners.items() if owner not in trained}
        self.new_slots |= {
            slot for slot, w in owners.items() if nodes.get(id(w)) not in was_trained
        }

    def _pair_ownerless(
        self, saved: _SavedOptimizer, optimizer: Optimizer, pairs: dict[int, int], same_order: bool
    ) -> None:
        """Adds to `pairs` the slots of weights that are not in this restore, or warns of them."""
        binder, graph, variables = self._binder, self._graph, variables_in(optimizer)
        objects, taken, bound_ids = binder.objects(), set(pairs.values()), binder.bound_ids()
        left = {
            i: node_id
            for i, node_id in enumerate(saved.variables)
            if node_id not in taken and node_id not in objects
            if saved.owners.get(node_id) not in objects
            and key_of(graph, node_id) in binder.matcher.available
        }
        unpaired = [i for i, v in enumerate(variables) if i not in pairs and id(v) not in bound_ids]
        if not left or not unpaired:
            return
        inside: dict[int, Trackable] = {}
        for obj in objects.values():
            if id(obj) not in inside and not has_listed_slots(obj):
                inside |= {id(each): each for each in descendants(obj, inside)}
        owners = owners_in(optimizer, inside.values())
        ownerless = [i for i in unpaired if id(owners.get(id(variables[i]))) not in inside]
        saved_names = {i: full_name(graph, left[i]) for i in ownerless if i in left}
        live_names = {i: path_of(variables[i]) for i in saved_names}
        if (
            same_order
            and _are_in_order(list(saved_names.values()), list(live_names.values()))
            and all(
                binder.shape_at(key_of(graph, left[i])) == variables[i].shape for i in saved_names
            )
        ):
            pairs |= {i: left[i] for i in saved_names}
            ownerless = [i for i in ownerless if i not in saved_names]
        elif any(node_id not in saved.owners for node_id in left.values()):
            ownerless = unpaired
        if ownerless:
            log.warning(
                "The optimizer's %s keep their values, since nothing tells which saved slots are "
                "theirs. Restore an optimizer in one call with its weights, and name those.",
                listing([path_of(variables[i]) for i in ownerless]),
            )


def _are_in_order(saved_names: list[str], live_names: list[str]) -> bool:
    """Whether slots have equal names, apart from the numbers that Keras gives each new layer."""
    pairs = []
    for old, new in zip(saved_names, live_names, strict=True):
        # A name may start with the optimizer's name, so only the endings are compared.
        fewer, more = sorted((old.count("/"), new.count("/")))
        count = max(fewer, 1) if fewer == more else fewer + 1
        pairs.append(["/".join(name.split("/")[-count:]) for name in (old, new)])
    known = {old for old, _ in pairs}
    return all(
        old == new or (new not in known and _NUMBER.sub("", old) == _NUMBER.sub("", new))
        for old, new in pairs
    )
