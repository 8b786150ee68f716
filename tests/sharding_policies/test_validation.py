import os

import pytest
import tensorflow as tf

import sharding_policies as sp
from sharding_policies.validation import lay_out
from tests.support.arrays import bits
from tests.support.files import VALUE, file_sizes
from tests.support.stock import restore_with, save_with


class Scripted(sp.ShardingPolicy):
    """Plans the tensor "w" as a function says, and the others properly."""

    def __init__(self, shards):
        self.shards = shards

    def plan(self, tensors):
        (w,) = [t for t in tensors if t.key.startswith("w/")]
        return [*self.shards(w), [t.whole() for t in tensors if t is not w]]


BROKEN = {
    r"leaves out w/\S+ \[0:6, 0:4\]": lambda w: [],
    r"leaves out w/\S+ \[2:3, 0:4\]": lambda w: [[w.slice(0, 2)], [w.slice(3, 6)]],
    r"w/\S+ \[3:4, 0:4\] more than once": lambda w: [[w.slice(0, 4)], [w.slice(3, 6)]],
    r"w/\S+ \[0:6, 0:4\] more than once": lambda w: [[w.whole()], [w.whole()]],
    # As many elements as the tensor has, but not the right ones.
    r"w/\S+ \[2:3, 0:4\] more than once": lambda w: [[w.slice(0, 3), w.slice(2, 5)]],
    r"w/\S+ \[0:7, 0:4\], which is out of bounds": lambda w: [
        [sp.Piece(w.key, sp.Box((0, 0), (7, 4)))]
    ],
    r"\[-1:5, 0:4\], which is out of bounds": lambda w: [
        [sp.Piece(w.key, sp.Box((-1, 0), (6, 4)))]
    ],
    r"\[0:24\], which is out of bounds": lambda w: [[sp.Piece(w.key, sp.Box((0,), (24,)))]],
    r"no such tensor \(did you mean w/": lambda w: [[sp.Piece(w.key + "x", w.box)]],
    "takes only pieces": lambda w: [[w]],
    "returned a Piece as a shard": lambda w: [w.whole()],
}


@pytest.mark.parametrize("saver", ["stock", "ours"])
@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_plan_is_refused_before_a_byte_is_written(saver, message, prefix, tmp_path):
    with pytest.raises(sp.PolicyError, match=f"Scripted.*{message}"):
        save_with(saver, prefix, Scripted(BROKEN[message]), w=tf.Variable(tf.ones([6, 4])))
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("saver", ["stock", "ours"])
def test_cutting_what_stock_cannot_reassemble_is_refused(saver, prefix):
    policy = Scripted(lambda w: [[w.slice(0, 3)], [w.slice(3, 6)]])
    with pytest.raises(sp.PolicyError, match=r"\[0:3\].*cannot reassemble float16"):
        save_with(saver, prefix, policy, w=tf.Variable(tf.ones([6], tf.float16)))


@pytest.mark.parametrize("saver", ["stock", "ours"])
def test_empty_shards_and_pieces_are_dropped_and_columns_work(saver, prefix):
    policy = Scripted(lambda w: [[], [w.slice(0, 1, 1)], [w.slice(9, 9)], iter([w.slice(1, 4, 1)])])
    w = tf.Variable(tf.random.normal([6, 4]))
    save_with(saver, prefix, policy, w=w)
    assert file_sizes(prefix)[:2] == [24, 72]
    assert len(file_sizes(prefix)) == 3
    for loader in ("stock", "ours"):
        restore_with(loader, prefix, w=(copy := tf.Variable(tf.zeros([6, 4]))))
        assert bits(copy) == bits(w)


def test_a_piece_of_another_task_is_refused():
    class Greedy(sp.ShardingPolicy):
        def plan(self, tensors):
            return [[sp.Piece("w", sp.Box((0,), (8,)))]]

    halves = [
        sp.TensorInfo("w", "int8", (8,), sp.Box((4 * i,), (4,)), task=f"t{i}") for i in (0, 1)
    ]
    with pytest.raises(
        sp.PolicyError, match=r"Greedy places w \[0:8\], some of which another task"
    ):
        lay_out(Greedy(), halves)
    with pytest.raises(sp.PolicyError, match="which another task holds"):
        lay_out(Greedy(), [sp.TensorInfo("v", "int8", (1,), task="t2"), *halves])
    # On one task, a piece may span parts.
    together = [sp.TensorInfo("w", "int8", (8,), half.box) for half in halves]
    assert lay_out(Greedy(), together).to_plan().file_sizes == [8]


def test_a_forgotten_return_and_an_endless_plan_are_refused(monkeypatch):
    class Forgetful(sp.ShardingPolicy):
        def plan(self, tensors):
            pass

    class Endless(sp.ShardingPolicy):
        def plan(self, tensors):
            while True:
                yield [tensors[0].whole()]

    tensors = [sp.TensorInfo("w" + VALUE, "int8", (1,))]
    with pytest.raises(sp.PolicyError, match="returned None"):
        lay_out(Forgetful(), tensors)
    monkeypatch.setattr("sharding_policies.limits.MAX_ENTRIES", 100)
    with pytest.raises(sp.PolicyError, match="more than 100 pieces"):
        lay_out(Endless(), tensors)


def test_keys_are_printed_without_control_codes():
    class Nothing(sp.ShardingPolicy):
        def plan(self, tensors):
            return []

    with pytest.raises(sp.PolicyError, match=r"a\\x1b\[2J"):
        lay_out(Nothing(), [sp.TensorInfo("a\x1b[2J", "int8", ())])
