"""Gives each slot of a Keras optimizer the values of its own weight's slot.

Such an optimizer lists its slots, and the weights that it trains, by position. TensorFlow is kept
from following those lists, since positions change with what is frozen.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from checkpoint_io.formats.keras_graph import (
    full_name,
    is_optimizer,
    key_of,
    nodes_in_list,
    owners_by_name,
    plain_paths,
    retired,
    slot_kind,
    slot_owners,
)
from checkpoint_io.keras.graph.binding import Binder
from checkpoint_io.keras.graph.outlines import info_of, reach
from checkpoint_io.keras.private.layers import layers_within, own_variables, path_of
from checkpoint_io.keras.private.optimizers import (
    after_build,
    has_listed_slots,
    is_built,
    owners_in,
    trained_by,
    variables_in,
)
from checkpoint_io.pairing.alignment import Aligner, Member
from sharding_policies import log
from sharding_policies.errors import listing

_NUMBER = re.compile(r"_[0-9]+(?=[_/]|$)")


class _Saved(NamedTuple):
    variables: Sequence[int]
    owners: Mapping[int, int]
    trained: Sequence[int]


class SlotMatcher:
    """The optimizers of one restore."""

    def __init__(self, graph: Any, binder: Binder, settle_later: Callable[[], None]) -> None:
        self._graph, self._binder, self._settle_later = graph, binder, settle_later
        self._waiting: list[tuple[int, Any]] = []
        self._saved = {
            number: _Saved(
                list(nodes_in_list(graph, number, "_variables").values()),
                slot_owners(graph, number),
                list(nodes_in_list(graph, number, "_trainable_variables").values()),
            )
            for number, node in enumerate(graph.nodes)
            if node.children and is_optimizer(node)
        }
        # Stock TensorFlow reaches the weights of a layer in a list only through the optimizer.
        reached = plain_paths(graph) if self._saved else {}
        trained = (n for saved in self._saved.values() for n in saved.trained if n not in reached)
        self._strays = list(dict.fromkeys(trained))
        # The ids and the nodes of the slots of weights that only one side trains.
        self.fresh: set[int] = set()
        self.spare: set[int] = set()

    def visit(self, number: int, obj: Any) -> None:
        """Takes an object that TensorFlow has just paired with a node, before it goes on."""
        if number not in self._saved or not has_listed_slots(obj):
            return
        listed = {*self._saved[number].variables, *self._saved[number].trained}
        for child in self._graph.nodes[number].children:
            inside = {edge.node_id for edge in self._graph.nodes[child.node_id].children}
            if inside & listed and child.node_id not in self._saved:
                child.local_name = retired(child.local_name)
        self._waiting.append((number, obj))
        if not is_built(obj):
            optimizer = weakref.ref(obj)

            def later() -> None:
                self._waiting.append((number, optimizer()))
                self._settle_later()

            after_build(obj, later)

    def settle(self, layers: Sequence[Any]) -> None:
        """Pairs slots, once weights have been paired."""
        waiting, self._waiting = self._waiting, []
        if strays := [number for number in self._strays if not self._binder.is_taken(number)]:
            self._pair_strays(strays, layers, [optimizer for _, optimizer in waiting])
        for number, optimizer in waiting:
            self._pair_slots(self._saved[number], optimizer)

    def _pair_strays(self, strays: list[int], layers: Sequence[Any], optimizers: list[Any]) -> None:
        bound = self._binder.bound()
        inside = (inner for layer in layers for _, inner in layers_within(layer, bound))
        found = [
            v for one in inside for p, v in own_variables(one).items() if p.startswith("weight")
        ]
        found += [variable for optimizer in optimizers for variable in trained_by(optimizer)]
        weights = list({id(v): v for v in found if id(v) not in bound}.values())
        # The names of its slots are often all that tells a weight's own.
        slots = {s: w for saved in self._saved.values() for s, w in saved.owners.items()}
        paths = [(at, path_of(weight)) for at, weight in enumerate(weights)]
        named = owners_by_name({slot: full_name(self._graph, slot) for slot in slots}, paths)
        pairs = {at: slots[slot] for slot, at in named.items() if slots[slot] in strays}
        if sorted(pairs.values()) != sorted(strays):
            shapes = [self._binder.shape_at(key_of(self._graph, number)) for number in strays]
            aligner = Aligner(
                [Member("", (), (str(shape),)) for shape in shapes],
                [Member("", (), (str(tuple(weight.shape)),)) for weight in weights],
                (),
            )
            pairs = {at: strays[other] for at, other in aligner.pairs.items()}
            unsure = [weights[at] for at in sorted(aligner.ambiguous)]
            if asked := [path_of(v) for v in unsure if self._binder.selects(info_of(v))]:
                problem = (
                    "ambiguous, since stock TensorFlow saved only some of the layers in a list"
                )
                self._binder.refuse(
                    listing(asked), f"{problem}. RestoreRules(exclude=...) skips them"
                )
        for at, number in pairs.items():
            self._binder.bind(number, weights[at])

    def _pair_slots(self, saved: _Saved, optimizer: Any) -> None:
        objects, variables = self._binder.objects(), variables_in(optimizer)
        # A weight that has been tied since has several nodes, and the values of the first.
        nodes = {id(obj): number for number, obj in reversed(objects.items())}
        owners = owners_in(optimizer, objects.values())
        offered: dict[tuple[int | None, str], list[int]] = {}
        for number in saved.variables:
            owner = saved.owners.get(number)
            name = "" if owner is None else full_name(self._graph, owner)
            kind = slot_kind(full_name(self._graph, number), name)
            offered.setdefault((owner, kind), []).append(number)
        pairs = {}
        for at, variable in enumerate(variables):
            weight = owners.get(id(variable))
            owner, name = (
                (None, "") if weight is None else (nodes.get(id(weight), -1), path_of(weight))
            )
            if found := offered.get((owner, slot_kind(path_of(variable), name))):
                pairs[at] = found.pop(0)
        unknown = [
            number for (owner, _), left in offered.items() if owner is None for number in left
        ]
        in_place = len(variables) == len(saved.variables) and all(
            saved.variables[at] == number for at, number in pairs.items()
        )
        if in_place:  # The checkpoint does not say whose these are, but nothing else has moved.
            pairs |= {at: n for at, n in enumerate(saved.variables) if n in unknown}
        self._pair_orphans(saved, optimizer, pairs, in_place)
        for at, number in pairs.items():
            if id(variables[at]) not in nodes:
                self._binder.bind(number, variables[at])
        # Plain SGD trains weights and has no slots, so slots alone do not tell what is frozen.
        trained = {nodes.get(id(weight)) for weight in [*owners.values(), *trained_by(optimizer)]}
        was_trained = {*saved.owners.values(), *saved.trained}
        self.spare |= {slot for slot, owner in saved.owners.items() if owner not in trained}
        self.fresh |= {slot for slot, w in owners.items() if nodes.get(id(w)) not in was_trained}

    def _pair_orphans(
        self, saved: _Saved, optimizer: Any, pairs: dict[int, int], in_place: bool
    ) -> None:
        """Adds to `pairs` the slots of weights that are not in this restore, or warns of them."""
        binder, graph, variables = self._binder, self._graph, variables_in(optimizer)
        objects, taken, bound = binder.objects(), set(pairs.values()), binder.bound()
        left = {
            at: number
            for at, number in enumerate(saved.variables)
            if number not in taken and number not in objects
            if saved.owners.get(number) not in objects and binder.offers(key_of(graph, number))
        }
        unpaired = [at for at, v in enumerate(variables) if at not in pairs and id(v) not in bound]
        if not left or not unpaired:
            return
        inside: dict[int, Any] = {}
        for obj in objects.values():
            if id(obj) not in inside and not has_listed_slots(obj):
                inside |= {id(each): each for each in reach(obj, inside)}
        owners = owners_in(optimizer, inside.values())
        orphans = [at for at in unpaired if id(owners.get(id(variables[at]))) not in inside]
        was = {at: full_name(graph, left[at]) for at in orphans if at in left}
        now = {at: path_of(variables[at]) for at in was}
        if (
            in_place
            and _are_in_order(list(was.values()), list(now.values()))
            and all(binder.shape_at(key_of(graph, left[at])) == variables[at].shape for at in was)
        ):
            pairs |= {at: left[at] for at in was}
            orphans = [at for at in orphans if at not in was]
        elif any(number not in saved.owners for number in left.values()):
            orphans = unpaired
        if orphans:
            log.warning(
                "The optimizer's %s keep their values, since nothing tells which saved slots are "
                "theirs. Restore an optimizer in one call with its weights, and name those.",
                listing([path_of(variables[at]) for at in orphans]),
            )


def _are_in_order(was: list[str], now: list[str]) -> bool:
    """Whether slots have the same names, but for the numbers that Keras gives each new layer."""
    pairs = []
    for old, new in zip(was, now, strict=True):
        # A name may start with the optimizer's own, which says nothing.
        count = min(old.count("/"), new.count("/")) + (old.count("/") != new.count("/")) or 1
        pairs.append(["/".join(name.split("/")[-count:]) for name in (old, new)])
    known = {old for old, _ in pairs}
    return all(
        old == new or (new not in known and _NUMBER.sub("", old) == _NUMBER.sub("", new))
        for old, new in pairs
    )
