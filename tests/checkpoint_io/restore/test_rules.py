import re

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import checkpoint_io as cio
import sharding_policies as sp
from tests.support.arrays import bits
from tests.support.files import VALUE

Rules = cio.RestoreRules


def read(prefix, rules, **objects):
    return cio.Checkpoint(**objects).read(prefix, cio.CheckpointOptions(rules=rules))


def module(**members):
    made = tf.Module()
    for name, member in members.items():
        setattr(made, name, member)
    return made


@pytest.mark.parametrize(
    ("rules", "keys"),
    [
        (Rules(include="enc"), ["enc/b", "enc/w"]),
        (Rules(include=["enc", "head"], exclude="b"), ["enc/w", "head/w"]),
        (Rules(exclude=lambda t: t.dtype == "float64"), ["step"]),
        (Rules(include="w", rename={"enc": "model/encoder"}), ["model/encoder/w", "head/w"]),
        (Rules(include="w", rename={"/w": "never", "head/w": "top"}), ["enc/w", "top"]),
        (Rules(include="enc", rename={"/enc": ""}), ["b", "w"]),
        (Rules(include="w", rename={re.compile(r"(\w+)/w"): r"w_\1"}), ["w_enc", "w_head"]),
        (Rules(include="step", rename=str.upper), ["STEP"]),
    ],
    ids=repr,
)
def test_choosing_and_renaming(rules, keys, prefix):
    cio.save(prefix, {"enc": {"w": 1.0, "b": 2.0}, "head": {"w": 3.0}, "step": 4})
    assert (
        list(cio.load(prefix, rules=rules))
        == list(cio.open_checkpoint(prefix, rules=rules))
        == keys
    )


def test_two_keys_renamed_to_one_are_refused(prefix):
    with pytest.raises(cio.MismatchError, match="both a and b to c"):
        cio.load(cio.save(prefix, {"a": 1, "b": 2}), rules=Rules(rename=lambda _: "c"))


NARROW = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4", "float32", "int8"]


@pytest.mark.parametrize("source", NARROW)
def test_casts(source, prefix):
    values = np.arange(400_000).reshape(400, 1000) % 7
    cio.save(
        prefix,
        {"w": values.astype(getattr(ml_dtypes, source, source))},
        policy=sp.BalancedPolicy(3),
    )
    for target in NARROW:
        loaded = cio.load(prefix, rules=Rules(cast={"w": target}))["w"]
        assert loaded.dtype.name == target
        np.testing.assert_array_equal(loaded.astype("f"), values)


def test_one_dtype_casts_floats_only_and_strings_never_cast(prefix):
    cio.save(prefix, {"w": 1.5, "step": 1, "name": "a"})
    loaded = cio.load(prefix, rules=Rules(cast=tf.bfloat16))
    assert {key: a.dtype.name for key, a in loaded.items()} == {
        "w": "bfloat16",
        "step": "int64",
        "name": "object",
    }
    with pytest.raises(cio.MismatchError, match="no cast gives"):
        cio.load(prefix, rules=Rules(cast={"name": "int8"}))


def test_like_checks_and_explains_everything_at_once(prefix):
    cio.save(
        prefix,
        {
            "layer": {
                "kernel": np.ones((2, 3), "f"),
                "bias": np.ones(3, "f"),
                "scale": np.float32(1),
            }
        },
    )
    like = {
        "layer": {
            "kernal": np.ones((2, 3), "f"),
            "bias": tf.TensorSpec([4]),
            "scale": np.float16(0),
        }
    }
    with pytest.raises(cio.MismatchError) as caught:
        cio.load(prefix, like)
    for line in (
        r"layer/kernal: .*Did you mean layer/kernel\?.*rename",
        r"layer/bias: .*resize",
        r"layer/scale: .*cast",
    ):
        assert re.search(line, str(caught.value))
    dry = cio.plan_restore(prefix, like)
    assert (dry.missing, list(dry.mismatched), dry.unused) == (
        ("layer/kernal",),
        ["layer/bias", "layer/scale"],
        ("layer/kernel",),
    )
    rules = Rules(rename={"kernel": "kernal"}, cast=True, resize="zeros")
    assert cio.load(prefix, like, rules=rules)["layer"]["bias"].tolist() == [1, 1, 1, 0]
    report = cio.plan_restore(prefix, like, rules=rules)
    assert report.renamed == {"layer/kernel": "layer/kernal"}
    assert report.cast == {"layer/scale": ("float32", "float16")}
    assert report.resized == {"layer/bias": ((3,), (4,))}
    loaded = cio.load(prefix, like, rules=Rules(include="scale", cast=True))["layer"]
    assert loaded["scale"] == 1 and loaded["bias"] is like["layer"]["bias"]


def test_keeping_needs_present_values(prefix):
    cio.save(prefix, {"w": ["a"]})
    present = np.array([b"x", b"y"], object)
    assert cio.load(prefix, {"w": present}, rules=Rules(resize="keep"))["w"].tolist() == [
        b"a",
        b"y",
    ]
    assert present[0] == b"x"
    with pytest.raises(cio.MismatchError, match="no present values"):
        cio.load(prefix, {"w": tf.TensorSpec([2], tf.string)}, rules=Rules(resize="keep"))


@pytest.mark.parametrize("slots_exist", [False, True])
def test_a_grown_vocabulary_with_its_slots(slots_exist, prefix):
    old, optimizer = tf.Variable(tf.ones([3, 2])), tf_keras.optimizers.legacy.Adam()
    optimizer.apply_gradients([(tf.ones([3, 2]), old)])
    cio.Checkpoint(table=old, optimizer=optimizer).write(prefix)
    new, fresh = tf.Variable(tf.fill([5, 2], 9.0)), tf_keras.optimizers.legacy.Adam()
    if slots_exist:
        fresh.apply_gradients([(tf.zeros([5, 2]), new)])
    rules = Rules(resize="keep")
    dry = cio.plan_restore(prefix, cio.Checkpoint(table=new, optimizer=fresh), rules=rules)
    assert float(new[0, 0]) == 9
    assert bool(fresh.get_slot_names()) == slots_exist
    report = read(prefix, rules, table=new, optimizer=fresh).expect_partial().report
    assert len(report.resized) == 3
    # A dry run makes no slots, so it reports only those that exist.
    assert set(dry.resized) == {k for k in report.resized if slots_exist or "SLOT" not in k}
    assert (dry == report) == slots_exist
    assert bits(new) == bits(np.concatenate([old, np.full((2, 2), 9, "f")]))
    assert bits(fresh.get_slot(new, "m")) == bits(
        np.pad(optimizer.get_slot(old, "m"), [(0, 2), (0, 0)])
    )


def test_renaming_objects(prefix):
    cio.Checkpoint(old=module(w=tf.Variable(1), b=tf.Variable(2)), gone=tf.Variable(3)).write(
        prefix
    )
    new = module(w=tf.Variable(0), b=tf.Variable(0), added=tf.Variable(0))
    status = read(prefix, Rules(rename={"old": "new"}), new=new).expect_partial()
    assert [int(v) for v in (new.w, new.b, new.added)] == [1, 2, 0]
    report = status.report
    assert (report.missing, report.unused) == (("new/added" + VALUE,), ("gone" + VALUE,))
    assert report.renamed["old/w" + VALUE] == "new/w" + VALUE
    with pytest.raises(AssertionError, match="not bound"):
        status.assert_existing_objects_matched()
    del new.added
    with pytest.raises(AssertionError, match="gone"):
        read(prefix, Rules(rename={"old": "new"}), new=new).expect_partial().assert_consumed()
    read(prefix, Rules(rename={"old": "new"}, exclude="gone"), new=new).assert_consumed()


def test_rules_apply_to_deferred_restores(prefix):
    layer = tf_keras.layers.Dense(2, bias_initializer="ones")
    layer.build((None, 3))
    cio.Checkpoint(layer=layer).write(prefix)
    later = tf_keras.layers.Dense(2, dtype="float64")
    read(prefix, Rules(exclude="bias", cast=True), layer=later).expect_partial()
    later.build((None, 3))
    assert bits(later.kernel) == bits(layer.kernel.numpy().astype("f8"))
    assert not np.any(later.bias)


def test_tf1_checkpoints(prefix):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        partitioner = tf.compat.v1.fixed_size_partitioner(2)
        tf.compat.v1.get_variable(
            "scope/weights",
            [6],
            tf.float64,
            tf.compat.v1.ones_initializer(),
            partitioner=partitioner,
        )
        tf.compat.v1.get_variable("bias", initializer=5.0)
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.train.Saver().save(session, prefix)
    by_key, by_name = tf.Variable(tf.zeros([6])), tf.Variable(0.0, name="bias")
    read(
        prefix, Rules(rename={"scope/weights": "w"}, cast=True), w=by_key, b=by_name
    ).assert_consumed()
    assert (by_key.numpy().tolist(), float(by_name)) == ([1] * 6, 5)
    assert cio.load_variables(prefix)["scope/weights"].shape == (6,)


def test_a_rule_that_matches_nothing_warns(prefix, warnings_logged):
    cio.load(cio.save(prefix, {"w": 1}), rules=Rules(exclude="optimiser"))
    assert warnings_logged() == ["The restore rule 'optimiser' matches no key."]


@pytest.mark.parametrize(
    ("value", "target"),
    [
        (np.float32(1e5), "float16"),
        (np.float32(500), "float8_e4m3fn"),
        (np.float64(1e300), "bfloat16"),
        (np.int32(70000), "float16"),
        (np.int64(2**31), "int32"),
        (np.int8(-1), "uint8"),
        (np.int8(8), "int4"),
        (np.float32(np.nan), "int32"),
        (np.float64(2**63), "int64"),
    ],
)
def test_a_cast_that_would_destroy_a_value_is_refused(value, target, prefix):
    cio.save(prefix, {"w": np.array([1, value], value.dtype)})
    rules = Rules(cast={"w": target})
    with pytest.raises(cio.MismatchError, match=f"w cannot be cast: {target} cannot hold"):
        cio.load(prefix, rules=rules)
    with pytest.raises(cio.MismatchError, match="cannot be cast"):
        cio.reshard(prefix, prefix, rules=rules, overwrite=True)
    assert cio.load(prefix)["w"].dtype == value.dtype


def test_a_cast_keeps_values_that_were_not_finite(prefix):
    cio.save(prefix, {"w": np.array([np.inf, np.nan, 0.1], "f")})
    loaded = cio.load(prefix, rules=Rules(cast="float16"))["w"]
    np.testing.assert_array_equal(loaded, np.array([np.inf, np.nan, 0.1], "float16"))


def test_an_overflow_is_found_before_any_variable_changes(prefix):
    values = np.ones(1 << 20, "f")
    values[-1] = 1e5
    cio.Checkpoint(a=tf.Variable(1.0), b=tf.Variable(values)).write(prefix)
    a, b = tf.Variable(0.0), tf.Variable(tf.zeros([1 << 20], tf.float16))
    with pytest.raises(cio.MismatchError, match="No variable was changed"):
        read(prefix, Rules(cast=True), a=a, b=b)
    assert not a.numpy() and not b.numpy().any()


def test_quantized_values_are_not_parted_from_their_scales(prefix):
    cio.save(
        prefix, {"w": np.ones(2, "int8"), "w_scale": np.ones(2), "pixels": np.ones(2, "uint8")}
    )
    with pytest.raises(cio.MismatchError, match=r"w: .*quantized"):
        cio.load(prefix, {"w": np.zeros(2)}, rules=Rules(cast=True, skip_mismatch=True))
    assert cio.load(prefix, {"pixels": np.zeros(2)}, rules=Rules(cast=True))["pixels"].all()


def with_tables(keys=(), steps=0):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    table.insert(tf.constant(keys, tf.string), tf.range(len(keys), dtype=tf.int64))
    data = iter(tf.data.Dataset.range(9))
    for _ in range(steps):
        next(data)
    return module(table=table, data=data)


def test_rules_carry_tables_and_iterators(prefix):
    cio.Checkpoint(old=with_tables(["a", "b"], 3), gone=tf.Variable(1)).write(prefix)
    rules, by_rules, by_stock = (
        Rules(rename={"old": "new"}, exclude="gone"),
        with_tables(),
        with_tables(),
    )
    read(prefix, rules, new=by_rules).assert_consumed()
    cio.reshard(prefix, f"{prefix}-2", rules=rules)
    tf.train.Checkpoint(new=by_stock).read(f"{prefix}-2").assert_consumed()
    for restored in (by_rules, by_stock):
        assert (int(restored.table.size()), int(next(restored.data))) == (2, 3)
    with pytest.raises(cio.MismatchError, match="only be left out with all of its object"):
        cio.reshard(prefix, f"{prefix}-3", rules=Rules(exclude="table-keys"))


@pytest.mark.parametrize("optimizers", [tf_keras.optimizers, tf_keras.optimizers.legacy])
def test_a_rename_carries_slots_that_are_made_later(prefix, optimizers):
    def step(optimizer, variable):
        optimizer.apply_gradients([(tf.ones(2), variable)])
        return variable.numpy().tolist()

    old, new = tf.Variable([1.0, 2.0]), tf.Variable([0.0, 0.0])
    saved, restored = (optimizers.SGD(0.1, 0.9) for _ in range(2))
    step(saved, old)
    cio.Checkpoint(old=old, optimizer=saved).write(prefix)
    read(prefix, Rules(rename={"old": "new"}), new=new, optimizer=restored).expect_partial()
    assert step(restored, new) == step(saved, old)


def test_a_rename_may_swap_objects_or_replace_an_excluded_one(prefix):
    cio.Checkpoint(a=module(w=tf.Variable(1)), b=module(w=tf.Variable(2))).write(prefix)
    for rules, expected in [
        (Rules(rename={"a": "b", "b": "a"}), [2, 1]),
        (Rules(rename={"a": "b"}, exclude="b"), [0, 1]),
    ]:
        a, b = module(w=tf.Variable(0)), module(w=tf.Variable(0))
        read(prefix, rules, a=a, b=b).expect_partial()
        assert [int(a.w), int(b.w)] == expected


@pytest.mark.parametrize("saver", [cio.Checkpoint, tf.train.Checkpoint])
def test_only_an_optimizer_is_dropped_as_one(prefix, saver):
    trainer = module(**{name: tf.Variable(1.0) for name in ("kernel", "iter", "learning_rate")})
    saver(optimizer=trainer, real=tf_keras.optimizers.SGD()).write(prefix)
    cio.reshard(prefix, f"{prefix}-slim", drop_optimizer=True)
    kept = [key.partition("/")[0] for key in cio.load(f"{prefix}-slim") if VALUE in key]
    assert kept == ["optimizer"] * 3


def test_a_resume_refuses_only_an_object_that_has_both_lost_and_gained_a_variable(tmp_path):
    def manager(*names):
        model = module(**{name: tf.Variable(0) for name in names})
        return cio.CheckpointManager(cio.Checkpoint(model=model), tmp_path, 1)

    prefix = manager("a", "b").save()
    assert manager("a").restore_or_initialize() == manager(*"abc").restore_or_initialize() == prefix
    with pytest.raises(cio.MismatchError, match=r"(?s)missing: 1\n  model/c.*unused: 1\n  model/b"):
        manager("a", "c").restore_or_initialize()
