"""Finds the values that a pairing leaves out, and that nothing excuses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from checkpoint_io.pairing.nodes import OWN_STATE, Node, Role
from checkpoint_io.pairing.pair import Pairing, is_selected
from checkpoint_io.pairing.rules import RestoreRules


class Unaccounted(NamedTuple):
    """The live values that get nothing, and the saved values that go nowhere."""

    missing: list[Node]
    unused: list[Node]


def unpaired(pairing: Pairing) -> Unaccounted:
    """Every value that has no value for a partner. A live asset counts even while it is empty."""
    filled = {live for saved, live in pairing.pairs if saved.tensors or saved.role is Role.OPAQUE}
    taken = {saved for saved, live in pairing.pairs if live.tensors or live.is_value}
    return Unaccounted(
        [n for n in pairing.live.walk() if (n.tensors or n.role is Role.ASSET) and n not in filled],
        [n for n in pairing.saved.walk() if n.tensors and n not in taken],
    )


def unaccounted(
    pairing: Pairing, rules: RestoreRules | None, *, weights_only: bool = False
) -> Unaccounted:
    """The unpaired values that must not go unnoticed.

    These are excused: what the rules leave out, optional state, the slots of a weight that only
    one side trains, and assets, unless one is missing while another is unused.
    """
    missing, unused = unpaired(pairing)
    if not missing and not unused:
        return Unaccounted([], [])
    partners = {node: other for both in pairing.pairs for node, other in (both, both[::-1])}
    excused = _excused_state(pairing, partners)
    ignored = (Role.OPTIONAL, Role.SLOT) if weights_only else (Role.OPTIONAL,)
    sides = [
        [n for n in side if n.role not in ignored and n not in excused and is_selected(n, rules)]
        for side in (missing, unused)
    ]
    if not all(any(node.role is Role.ASSET for node in side) for side in sides):
        sides = [[node for node in side if node.role is not Role.ASSET] for side in sides]
    return Unaccounted(*sides)


def _excused_state(pairing: Pairing, partners: Mapping[Node, Node]) -> set[Node]:
    excused = {node for layer in pairing.displaced for node in layer.contents()}
    for saved, live in pairing.pairs:
        if OWN_STATE in live.children:  # Earlier releases stored the caches of such a layer.
            excused.update(node for node in saved.contents() if node.role is Role.OPAQUE)
        if saved.role is Role.OPTIMIZER:
            for optimizer, other in ((saved, live), (live, saved)):
                trained = set(other.trained)
                slots = (slot for slot in optimizer.listed if slot.owner)
                excused.update(s for s in slots if s.owner and partners.get(s.owner) not in trained)
    return excused


def misplaced(pairing: Pairing, rules: RestoreRules | None) -> Unaccounted:
    """The unaccounted values of each object that has both kinds, as after a renamed attribute."""
    missing, unused = unaccounted(pairing, rules)
    partners = {live: saved for saved, live in pairing.pairs}
    # An attribute's layer that is not built yet will have weights.
    attributes = (c for live in partners if not live.is_list for c in live.children.values())
    missing += [node for node in attributes if not node.is_built and node not in partners]
    counter = pairing.saved.children.get("save_counter"), pairing.live.children.get("save_counter")

    def by_object(
        root: Node, paired: Mapping[Node, Node], nodes: Iterable[Node]
    ) -> dict[Node, object]:
        holders = {root: pairing.saved}
        for node in root.walk():
            for member in node.members:
                holders.setdefault(member, paired.get(node, holders[node]))
        return {n: (holders.get(n), n.role is Role.SLOT) for n in nodes if n not in counter}

    first = by_object(pairing.live, partners, missing)
    second = by_object(pairing.saved, {saved: saved for saved, _ in pairing.pairs}, unused)
    both = set(first.values()) & set(second.values())
    return Unaccounted(*([n for n, at in side.items() if at in both] for side in (first, second)))
