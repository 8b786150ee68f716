"""Trees that need no JAX."""

import collections
import dataclasses
import enum
import functools
import types

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import checkpoint_io as cio
import sharding_policies as sp
from tests.support.processes import run_python
from tests.support.stock import stock_load

Moments = collections.namedtuple("Moments", "count scale")
Phase = enum.IntEnum("Phase", "WARM STEADY")


@dataclasses.dataclass(frozen=True)
class Run:
    weights: object
    step: int = 0
    act: object = dataclasses.field(default=None, metadata={"static": True})

    def __post_init__(self):
        object.__setattr__(self, "step", self.step * 2)

    @functools.cached_property
    def total(self):
        return self.weights.sum()


class Settings(dict):
    def __init__(self, *args, **items):
        super().__init__(*args, **items)
        self.__dict__ = self


class Named(dict):
    def __init__(self, name, **items):
        super().__init__(items)


class Layers(list):
    pass


def exactly(value):
    """Equal only for the same types, order and bits."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    if dataclasses.is_dataclass(value):
        return type(value), exactly(dataclasses.asdict(value))
    if isinstance(value, dict):
        return type(value), [(key, exactly(child)) for key, child in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), [exactly(child) for child in value]
    return type(value), repr(value)


def blank(value):
    """The same tree as a new run has it."""
    if isinstance(value, np.ndarray):
        return np.zeros_like(value)
    if isinstance(value, dict):
        return {key: blank(child) for key, child in value.items()}
    if isinstance(value, Moments):
        return Moments(*map(blank, value))
    return type(value)(map(blank, value)) if isinstance(value, list | tuple) else type(value)()


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**70), 2**70) | st.sampled_from([2**53 + 1, 2**63, -1]),
    st.floats(),
    st.text("aé\0", max_size=2),
    st.binary(max_size=2),
    st.integers(0, 9).map(np.int8),
    st.floats(width=32).map(np.float32),
    st.integers(0, 2).map(lambda n: np.arange(n, dtype="f2")),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.builds(Moments, inner, inner),
        st.dictionaries(st.sampled_from(["b", "a", 10, 2]), inner, max_size=3),
    ),
    max_leaves=8,
)


@settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(tree=TREES)
def test_any_tree_comes_back_into_a_blank_one(tree, prefix):
    cio.save(prefix, {"t": tree}, durable=False)
    assert exactly(cio.load(prefix, {"t": blank(tree)})["t"]) == exactly(tree)


def test_keys_are_paths_and_stock_tensorflow_reads_them(prefix):
    tree = {
        "opt": (Moments(np.int64(2**53 + 1), np.float32(0.5)), None, {}),
        "layers": [np.ones(2), {7: np.ones(2)}],
        ("flat", 0): True,
        "run": Run(np.ones(1), act=print),
        "grid": [[1, 2], [3, 4]],
        "shape": (2, 3),
        "pair": (2, 0.5),
        "inexact": [2**53 + 1, 0.5],
        "ragged": [[1], [1, 2]],
        "empty": [],
    }
    flat = cio.load(cio.save(prefix, tree))
    assert sorted(flat) == sorted(stock_load(prefix))
    assert " ".join(sorted(flat)) == (
        "empty flat/0 grid inexact/0 inexact/1 layers/0 layers/1/7 opt/0/count opt/0/scale "
        "pair/0 pair/1 ragged/0 ragged/1 run/step run/weights shape"
    )
    assert (flat["opt/0/count"], flat["grid"].shape) == (2**53 + 1, (2, 2))
    assert sorted(piece.key for piece in cio.plan(tree).shards[0].pieces) == sorted(flat)
    assert sorted(cio.plan_restore(prefix, tree).loaded) == sorted(flat)


def test_containers_keep_their_class_and_order(prefix):
    tree = (
        collections.OrderedDict(z=1, a=2),
        collections.defaultdict(list, z=1.5),
        Settings(z=Phase.STEADY, a="é"),
        Layers([np.ones(2), np.zeros(2)]),
        collections.deque([1.0, 2.0], 5),
    )
    loaded = cio.load(cio.save(prefix, tree), tree)
    assert exactly(loaded) == exactly(tree)
    assert (loaded[1].default_factory, loaded[4].maxlen) == (list, 5)
    assert cio.load(prefix, {0: Settings(a=0)})[0].a == 2
    for odd in (types.MappingProxyType({"a": 0, "z": 0}), Named("odd", a=0, z=0)):
        assert exactly(cio.load(prefix, {0: odd})) == exactly({0: {"a": 2, "z": 1}})


def test_a_dataclass_gets_the_saved_values_and_nothing_stale(prefix):
    cio.save(prefix, Run(np.ones(3), 4, act=min))
    like = Run(np.zeros(3), act=max)
    assert like.total == 0
    loaded = cio.load(prefix, like)
    assert (loaded.step, loaded.total, loaded.act, like.step) == (8, 3, max, 0)


def test_fields_are_found_by_name(prefix):
    cio.save(prefix, Moments(1, 2))
    assert cio.load(prefix, collections.namedtuple("Swapped", "scale count")(0, 0)) == (2, 1)
    assert cio.load(prefix, {"scale": 0}) == {"scale": 2}


def test_a_numpy_generator_resumes(prefix):
    rng, fresh = np.random.default_rng(1), np.random.default_rng(2)
    cio.save(prefix, rng.bit_generator.state)
    fresh.bit_generator.state = cio.load(prefix, fresh.bit_generator.state)
    assert fresh.random() == rng.random()


@pytest.mark.parametrize(
    ("saved", "like", "message"),
    [
        ([np.ones(1)] * 3, [np.ones(1)] * 2, "a/2: saved in a longer sequence"),
        ([np.ones(1)] * 2, [np.ones(1)] * 3, "a/2: not in the checkpoint"),
        ([{"w": 1}], [], "a/0/w: saved in a longer sequence"),
        ([1, 2, 3], [0, 0], "shape"),
        ([0.5], [0], "saved as float64"),
        ((1, 2), Moments(0, 0), "a/count: not in the checkpoint"),
        (None, 0, "a: not in the checkpoint"),
        (0.5, 0, "saved as float64"),
        (2, False, "saved as int64"),
        ("12", 0, "saved as text"),
        (b"\xff", "", "a does not fit"),
        (3, Phase.WARM, "not a valid Phase"),
        ([0.1], [np.float32(0)], "float32 cannot hold 0.1"),
        ([300], [np.int8(0)], "int8 cannot hold 300"),
    ],
)
def test_a_tree_that_differs_is_refused(saved, like, message, prefix):
    cio.save(prefix, {"a": saved})
    with pytest.raises(cio.MismatchError, match=message):
        cio.load(prefix, {"a": like})


def test_what_may_differ(prefix):
    saved = {"history": [0.5, 0.25], "words": ["é"], "step": np.int32(3), "unwanted": np.ones(2)}
    like = {"history": [], "words": [], "step": 0, "unwanted": None}
    assert exactly(cio.load(cio.save(prefix, saved), like)) == exactly(
        {**saved, "step": 3, "unwanted": None}
    )


def test_what_rules_leave_out_keeps_its_value(prefix):
    cio.save(prefix, {"m": Moments({"a": 1, "b": 2}, 3), "l": [np.ones(1)] * 2, "x": 4})
    like = {"m": Moments({"a": 0, "b": 0}, 0), "l": [np.zeros(1)], "x": 0}
    loaded = cio.load(prefix, like, rules=cio.RestoreRules(exclude=["m/count/b", "l/1", "x"]))
    assert loaded == {"m": Moments({"a": 1, "b": 0}, 3), "l": [1], "x": 0}


def test_anything_with_a_shape_and_a_dtype_is_still_a_leaf(prefix):
    spec = collections.namedtuple("Spec", "shape dtype")((2,), "float64")
    like = {"a": spec, "b": sp.TensorInfo("b", "float64", (2,))}
    loaded = cio.load(cio.save(prefix, dict.fromkeys(like, np.ones(2))), like)
    assert exactly(loaded) == exactly(dict.fromkeys(like, np.ones(2)))
    assert cio.plan(like).shards[0].nbytes == 32


def test_a_tree_that_contains_itself(prefix):
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        cio.save(prefix, {"a": loop})


def test_numpy_trees_need_neither_jax_nor_tensorflow(tmp_path):
    script = """
        import sys
        sys.modules.update(jax=None, tensorflow=None, keras=None)
        import collections, dataclasses, numpy as np, checkpoint_io as cio
        Pair = collections.namedtuple("Pair", "a b")
        tree = dataclasses.make_dataclass("State", ["x"])([Pair(np.ones(1), {1: None, 2: 2**70})])
        manager = cio.TreeManager(sys.argv[1], 1, enable_async=True, incremental=True)
        manager.save(1, tree)
        assert manager.restore(tree) == tree
    """
    run_python(script, tmp_path)


@pytest.mark.parametrize("numbers", [[2**63, 1], [[2**63], [-1]], [np.uint64(1), np.int64(-1)]])
def test_integers_that_share_no_dtype_stay_integers(prefix, numbers):
    tree = {"seeds": numbers}
    assert repr(cio.load(cio.save(prefix, tree), tree)) == repr(tree)


def test_a_list_of_arrays_and_their_stack_are_told_apart(prefix):
    rows, stack = {"w": [np.ones(2), np.zeros(2)]}, {"w": np.eye(2)}
    with pytest.raises(cio.MismatchError, match="w: saved element by element"):
        cio.load(cio.save(prefix, rows), stack)
    with pytest.raises(cio.MismatchError, match=r"w/0: .* where w is one tensor"):
        cio.load(cio.save(prefix, stack), rows)
