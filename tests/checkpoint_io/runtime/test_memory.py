import json
import sys

import pytest

from tests.support.processes import run_python

SCRIPT = """
    import json, sys
    import numpy as np, tensorflow as tf
    import sharding_policies as sp
    from harness.measuring import measure
    from checkpoint_io import Checkpoint, CheckpointOptions, RestoreRules, reshard

    cpus, prefix = sp.testing.virtual_devices(2), sys.argv[1]
    table = tf.Variable(tf.ones([1 << 16, 1024]))
    table.scatter_add(tf.IndexedSlices(tf.ones([1, 1024]), [3]))
    with tf.distribute.MirroredStrategy(cpus).scope():
        mirrored = tf.Variable(tf.zeros([1 << 15, 1024]))
    for replica in mirrored.values:
        replica.assign_add(tf.ones_like(replica))
    words = tf.Variable(tf.strings.join([tf.strings.as_string(tf.range(150_000)), "x" * 1000]))
    checkpoint = Checkpoint(table=table, mirrored=mirrored, words=words)
    narrow = Checkpoint(table=tf.Variable(tf.ones([1 << 16, 1024], tf.float16)))

    def options(**settings):
        return CheckpointOptions(memory_budget="16MiB", **settings)

    steps = {
        "save": lambda: checkpoint.write(prefix, options(policy=sp.MaxShardSizePolicy("100MB"))),
        "restore": lambda: checkpoint.read(prefix, options()),
        "cast": lambda: narrow.read(prefix, options(rules=RestoreRules(cast=True))),
        "reshard": lambda: reshard(prefix, prefix + "2", memory_budget="16MiB"),
    }
    print(json.dumps({name: measure(step)[1] for name, step in steps.items()}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_tensors_far_above_the_budget_stay_within_it(prefix):
    peaks = json.loads(run_python(SCRIPT, prefix).stdout)
    assert max(peaks.values()) <= 16 + 64, peaks


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("mib", [1, 32])
@pytest.mark.slow
def test_short_strings_reuse_the_memory_of_the_old_ones(mib, prefix):
    script = """
        import sys, tensorflow as tf
        from harness.measuring import measure
        from checkpoint_io import Checkpoint, CheckpointOptions

        numbers = tf.strings.as_string(tf.range(2_000_000), width=11)
        words = tf.Variable(tf.strings.join([numbers] * 3, "-"))
        checkpoint, options = Checkpoint(words=words), CheckpointOptions(memory_budget=sys.argv[2])
        checkpoint.write(sys.argv[1], options)
        print(measure(lambda: checkpoint.read(sys.argv[1], options))[1])
    """
    assert float(run_python(script, prefix, f"{mib}MiB").stdout) <= mib + 64


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_tools_hold_no_huge_element_and_only_a_budget_of_columns(prefix):
    script = """
        import contextlib, io, json, sys
        import numpy as np
        import checkpoint_io as cio, sharding_policies as sp
        from harness.measuring import measure
        from checkpoint_io.bundle.variants import Variant
        from checkpoint_io.cli.main import main

        def peak(budget, *arguments):
            def run():
                with contextlib.redirect_stdout(io.StringIO()):
                    assert main([*arguments, "--memory-budget", f"{budget}MiB"]) == 0
            return measure(run)[1] - budget

        a, b, c, d = (sys.argv[1] + name for name in "abcd")
        huge = bytes(80 << 20)
        words, state = np.array([b"a", huge, b"b"], object), np.array([Variant(huge)], object)
        cio.save(a, {"words": words, "state": state}, durable=False)
        cio.save(c, {"w": np.ones((1 << 14, 2048), "f")}, durable=False)
        policy = sp.MeshPolicy(sp.Mesh({"y": 32}), {"w": sp.PartitionSpec(None, "y")})
        columns = lambda: cio.reshard(c, d, policy, memory_budget="32MiB", durable=False)
        print(json.dumps({
            "verify": peak(1, "verify", a, "--finite"),
            "plan": peak(1, "plan", a, "--num-shards", "3"),
            "reshard": peak(1, "reshard", a, b, "--num-shards", "3"),
            "exclude": peak(1, "reshard", a, b, "--exclude", "state", "--overwrite"),
            "diff of strings": peak(1, "diff", b, b),
            "columns": measure(columns)[1] - 32,
            "diff of columns": peak(32, "diff", c, d),
        }))
    """
    peaks = json.loads(run_python(script, prefix).stdout)
    assert max(peaks.values()) <= 64, peaks
