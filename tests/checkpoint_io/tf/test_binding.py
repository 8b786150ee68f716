"""Each variable gets the value, and each status the verdict, that stock TensorFlow gives it."""

import pytest
import tensorflow as tf

import checkpoint_io as cio


def variables(*values):
    return [tf.Variable(float(value)) for value in values]


def tied_since_the_save(kind, write):
    (both,) = variables(0)
    return kind(a=both, b=both).read(write(a=1, b=2)), [both]


def untied_since_the_save(kind, write):
    (saved,), (a, b) = variables(1), variables(0, 0)
    return kind(a=a, b=b).read(write(a=saved, b=saved)), [a, b]


def made_after_the_restore(kind, write):
    root, (a, b, c) = kind(inner=tf.Module()), variables(0, 0, 0)
    status = root.read(write(a=1, inner={"b": 2}, later={"c": 3}))
    root.a, root.inner.b, root.later = a, b, {"c": c}
    return status, [a, b, c]


def restored_again_before_a_deferred_restore(kind, write):
    root, (a,) = kind(), variables(0)
    status = root.read(write(inner={"a": 1}))
    kind(a=a).read(write(a=2))
    root.inner = {"a": a}
    return status, [a]


def with_one_more_and_one_less(kind, write):
    a, b = variables(0, 0)
    return kind(a=a, b=b).read(write(a=1, c=2)), [a, b]


def with_a_variable_on_a_variable(kind, write):
    (saved, saved.extra), (a, a.extra) = variables(1, 2), variables(0, 0)
    return kind(a=a).read(write(a=saved)), [a, a.extra]


@pytest.mark.parametrize(
    "case",
    [
        tied_since_the_save,
        untied_since_the_save,
        made_after_the_restore,
        restored_again_before_a_deferred_restore,
        with_one_more_and_one_less,
        with_a_variable_on_a_variable,
    ],
)
def test_binding_is_that_of_stock(case, tmp_path):
    def write(**tree):
        tree = tf.nest.map_structure(lambda x: variables(x)[0] if type(x) is int else x, tree)
        return tf.train.Checkpoint(**tree).write(f"{tmp_path}/{len(list(tmp_path.iterdir()))}")

    def passes(check):
        try:
            check()
        except AssertionError:
            return False
        return True

    def outcome(kind):
        status, restored = case(kind, write)
        checks = status.assert_consumed, status.assert_existing_objects_matched
        status.expect_partial()
        return [float(each) for each in restored], [passes(check) for check in checks]

    assert outcome(cio.Checkpoint) == outcome(tf.train.Checkpoint)


@pytest.mark.parametrize("first", [None, "z"])
def test_a_later_restore_that_leaves_a_variable_out_cancels_no_deferred_one(first, tmp_path):
    def read(name, include, *values):
        saved = tf.train.Checkpoint(**dict(zip("az", variables(*values), strict=True)))
        rules = include and cio.RestoreRules(include=include)
        return root.read(saved.write(f"{tmp_path}/{name}"), cio.CheckpointOptions(rules=rules))

    root = cio.Checkpoint()
    statuses = [read("oldest", "z", 5, 6), read("older", first, 1, 2), read("newer", "a", 3, 4)]
    root.a, root.z = variables(0, 0)
    assert (float(root.a), float(root.z)) == (3, 2)
    for status in statuses:
        status.assert_existing_objects_matched().expect_partial()
