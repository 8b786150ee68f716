"""Properties of `pair`, on generated trees and with no framework."""

import collections
import itertools
import random

import hypothesis
import hypothesis.strategies as st
import pytest

from checkpoint_io.bundle.entries import Label, StoredTensor
from checkpoint_io.pairing.accounting import misplaced, unaccounted
from checkpoint_io.pairing.nodes import Node, Order, Role
from checkpoint_io.pairing.pair import pair
from checkpoint_io.pairing.rules import RestoreRules
from sharding_policies import dtypes

seeded = hypothesis.settings(max_examples=60, derandomize=True, deadline=None, database=None)
# A spec is a class, whether the user names the layer, and its width or the specs inside it.
LEAVES = st.tuples(st.sampled_from(["dense", "conv"]), st.booleans(), st.integers(1, 2))
HOLDERS = st.sampled_from(["sequential", "functional", "block", "pruned", "twoway"])
SPECS = st.recursive(
    LEAVES, lambda inner: st.tuples(HOLDERS, st.booleans(), st.lists(inner, min_size=1, max_size=4))
)
MODELS = st.lists(SPECS, min_size=1, max_size=5)


def weight(name, shape, identity, role=Role.WEIGHT):
    tensor = StoredTensor(identity, dtypes.lookup("float32"), shape, [], label=Label(name))
    return Node(role, name, tensors=[tensor])


def layer(name, width=1, identity=None, kind="dense"):
    kernel = weight(f"{name}/kernel", (width,), identity or name)
    return Node(Role.LAYER, name, kind, children={"kernel": kernel})


def model(*layers, name="sequential"):
    return Node(Role.LAYER, name, "sequential", listed=list(layers))


def build(specs, seed, dropped=()):
    """A compiled model. `seed` shifts the default numbers. A key is a place in `specs`."""
    rng = random.Random(seed)
    counters = collections.defaultdict(lambda: itertools.count(rng.randrange(12)))

    def default(kind):
        return f"{kind}_{number}" if (number := next(counters[kind])) else kind

    def make(spec, place):
        kind, is_named, inside = spec
        name = f"my{place.replace('/', 'x')}" if is_named else default(kind)
        if isinstance(inside, int):
            return layer(name, inside, place, kind)
        inner = members(inside, place)
        if kind in ("sequential", "functional"):
            order = Order.BRANCHES if kind == "functional" else Order.CALLS
            return Node(Role.LAYER, name, kind, listed=list(inner.values()), order=order)
        for each in inner.values() if kind == "twoway" else ():
            each.name = f"forward_{each.name}"
        if kind == "pruned" and inner and not is_named:
            name = f"pruned_{next(iter(inner.values())).name}"
        return Node(Role.LAYER, name, kind, children=inner)

    def members(inside, place):
        places = {f"{place}/{number}": spec for number, spec in enumerate(inside)}
        return {at: make(spec, at) for at, spec in places.items() if at not in dropped}

    root = model(*members(specs, "").values())
    trained = [node for node in root.walk() if node.tensors and rng.random() < 0.7]
    slots = [weight(f"m/{w.name}", w.shape, f"{w.tensors[0].key}:m", Role.SLOT) for w in trained]
    for slot, owner in zip(slots, trained, strict=True):
        slot.owner, slot.kind = owner, "m"
    root.children["optimizer"] = Node(Role.OPTIMIZER, listed=slots, trained=trained)
    return root


def keys_of(pairing):
    return [(a.tensors[0].key, b.tensors[0].key) for a, b in pairing.pairs if a.tensors]


@seeded
@hypothesis.given(MODELS, st.integers(), st.integers())
def test_an_unchanged_tree_pairs_with_itself_under_any_default_numbers(specs, first, second):
    pairing = pair(build(specs, first), build(specs, second))
    assert not pairing.ambiguous and unaccounted(pairing, None) == ([], [])
    assert all(saved == live for saved, live in keys_of(pairing))


PLACES = st.sets(st.sampled_from(["/0", "/1", "/2", "/0/0", "/0/1", "/1/0", "/1/1"]), max_size=2)


@seeded
@hypothesis.given(MODELS, MODELS, PLACES, st.booleans())
def test_every_value_is_paired_once_or_reported_or_excused(specs, others, dropped, is_edit):
    saved, live = build(specs, 0), build(specs if is_edit else others, 1, dropped)
    rules = RestoreRules(exclude="myx1")
    pairing = pair(saved, live, rules)
    reported = unaccounted(pairing, rules)
    for side, root, left in zip((0, 1), (saved, live), reported[::-1], strict=True):
        paired = [both[side] for both in pairing.pairs if both[0].tensors and both[1].tensors]
        assert len(paired) == len(set(paired)) and not set(paired) & set(left)
        for node in set(root.walk()) - {*paired, *left}:
            assert node.role is not Role.WEIGHT or "myx1/" in node.name


@seeded
@hypothesis.given(st.lists(LEAVES, min_size=1, max_size=6), PLACES, st.integers())
def test_removing_layers_gives_no_weight_another_ones_value(specs, dropped, seed):
    pairing = pair(build(specs, 0), build(specs, seed, dropped))
    assert all(saved == live for saved, live in keys_of(pairing))


def test_names_that_a_counter_has_shifted_are_not_trusted():
    saved, live = (model(*(layer(f"gate_{n}") for n in range(at, at + 3))) for at in (1, 2))
    assert list(pair(saved, live).ambiguous) == ["gate_2", "gate_3", "gate_4"]
    pairing = pair(saved, live, RestoreRules(exclude=["gate_1", "gate_4"]))
    assert not pairing.ambiguous and keys_of(pairing) == [("gate_2",) * 2, ("gate_3",) * 2]


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("name", ["backbone", "sequential_3"])
def test_layers_pair_across_nesting(direction, name):
    def backbone(number):
        return model(layer("lower"), layer(f"dense_{number}", 1, "unnamed"), name=name)

    pairing = pair(*[backbone(1), model(backbone(5), layer("head"))][::direction])
    assert keys_of(pairing) == [("lower",) * 2, ("unnamed",) * 2] and not pairing.ambiguous


def test_a_model_that_is_nested_twice_is_ambiguous():
    towers = model(*(model(layer("lower"), name=name) for name in ("left", "right")))
    pairing = pair(model(layer("lower")), towers)
    assert list(pairing.ambiguous) == ["left, right"] and not keys_of(pairing)


def test_a_new_head_takes_nothing_through_the_names_inside_it():
    saved, live = (model(layer("body"), model(layer("out"), name=n)) for n in ("mood", "topic"))
    pairing = pair(saved, live, RestoreRules(skip_mismatch=True))
    assert keys_of(pairing) == [("body", "body")]


def test_only_an_object_that_has_both_lost_and_gained_a_value_is_misplaced():
    def objects(**names):
        holders = {
            holder: Node(Role.OBJECT, children={name: weight(name, (), name) for name in inside})
            for holder, inside in names.items()
        }
        return Node(Role.OBJECT, children=holders)

    saved = objects(a="wx", b="y")
    assert misplaced(pair(saved, objects(a="w", b="yz")), None) == ([], [])
    found = misplaced(pair(saved, objects(a="wv", b="yz")), None)
    assert [[node.name for node in side] for side in found] == [["v"], ["x"]]
