"""Shardwright beside its peers. Run: make bench

Each save and each restore gets a fresh process, as after a restart. Contenders take turns.
"""

import collections
import gc
import json
import pathlib
import statistics
import tempfile
import threading
import time
import timeit

import tensorflow as tf
from absl import app, flags, logging

from benchmarks import chart, page_cache
from benchmarks.contenders import CONTENDERS, HOLD_STRINGS, IN_BACKGROUND
from benchmarks.workloads import WORKLOADS
from harness.measuring import in_fresh_process, measure

ROUNDS = flags.DEFINE_integer("rounds", 3, "Trials of each contender.")
CHOSEN = flags.DEFINE_list("workloads", list(WORKLOADS), "Which workloads to run.")
ONLY = flags.DEFINE_multi_enum("contender", list(CONTENDERS), list(CONTENDERS), "Which to run.")
FOLDER = flags.DEFINE_string("folder", None, "A folder on the disk to measure.")
OUT = flags.DEFINE_string("out", "build/benchmark", "Where the .json and the .png go.")


def set_up(workload, name, folder, seed):
    tf.random.set_seed(seed)
    variables = WORKLOADS[workload]()
    return variables, CONTENDERS[name](variables, folder)


def sample(variables):
    return [str(v.read_value_no_copy()[-1].numpy()) for v in list(variables.values())[::97]]


def save_trial(workload, name, folder):
    variables, contender = set_up(workload, name, folder, seed=1)
    seconds, mib = measure(contender.save)
    return {"save_s": seconds, "save_mib": mib}, sample(variables)


def restore_trial(workload, name, folder, is_cold):
    variables, contender = set_up(workload, name, folder, seed=2)
    contender.cold = is_cold
    (page_cache.drop if is_cold else page_cache.warm)(page_cache.files_in(folder))
    seconds, mib = measure(contender.restore)
    found = {"cold_restore_s": seconds} if is_cold else {"restore_s": seconds, "restore_mib": mib}
    return found, sample(variables)


def background_trial(workload, name, folder):
    """Trains right through a save. Lost time is the time taken less that of the steps done."""
    variables, contender = set_up(workload, name, folder, seed=1)
    gradients = {tuple(v.shape): tf.ones(v.shape) for v in variables.values()}

    @tf.function(autograph=False)
    def step():
        for variable in variables.values():
            variable.assign_sub(gradients[tuple(variable.shape)], read_value=False)

    step()
    found = {}
    for label in ("first_", ""):  # Stock TensorFlow sets up its copies in the first save.
        gc.collect()
        step_seconds = statistics.median(timeit.repeat(step, number=1, repeat=7))
        done, steps, start = threading.Event(), 0, time.perf_counter()
        contender.save(in_background=True, done=done.set)
        found[f"{label}pause_s"] = time.perf_counter() - start
        while not done.is_set() or not steps:
            step()
            steps += 1
        found[f"{label}lost_s"] = time.perf_counter() - start - steps * step_seconds
        contender.checkpoint.sync()
    return found


def one_round(workload, name):
    with tempfile.TemporaryDirectory(dir=FOLDER.value) as folder:
        found, saved = in_fresh_process(save_trial, workload, name, folder)
        for is_cold in (True, False):
            times, restored = in_fresh_process(restore_trial, workload, name, folder, is_cold)
            if restored != saved and not name.startswith("bare disk"):
                raise RuntimeError(f"{name} restored other values than it saved")
            found |= times
    if workload == "gpt2" and name in IN_BACKGROUND:
        with tempfile.TemporaryDirectory(dir=FOLDER.value) as folder:
            found |= in_fresh_process(background_trial, workload, name, folder)
    return found


def main(_):
    logging.set_verbosity(logging.ERROR)
    results = {}
    for workload in CHOSEN.value:
        names = [name for name in ONLY.value if workload != "strings" or name in HOLD_STRINGS]
        trials = {name: collections.defaultdict(list) for name in names}
        for _ in range(ROUNDS.value):
            for name in names:
                for figure, value in one_round(workload, name).items():
                    trials[name][figure].append(round(value, 4))
        results[workload] = {
            name: {
                k: {"median": statistics.median(v), "min": min(v), "max": max(v)}
                for k, v in figures.items()
            }
            for name, figures in trials.items()
        }
        for name, figures in results[workload].items():
            shown = (
                f"{k} {v['median']:.3g} ({v['min']:.3g}-{v['max']:.3g})" for k, v in figures.items()
            )
            print(f"{workload}, {name}: {', '.join(shown)}", flush=True)
    out = pathlib.Path(OUT.value)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
    chart.draw(results, out.with_suffix(".png"))


if __name__ == "__main__":
    app.run(main)
