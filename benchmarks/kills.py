"""Counts how often a SIGKILL loses each saver's checkpoint. Run: python -m benchmarks.kills"""

from absl import app, flags

from harness import kills

KILLS = flags.DEFINE_integer("kills", 200, "SIGKILLs for each saver.")
SAVERS = flags.DEFINE_list(
    "savers", ["shardwright", "incremental", "stock"], "Which savers to try."
)


def main(_):
    kills.preload(SAVERS.value)
    for name in SAVERS.value:
        lost = kills.count_losses(name, KILLS.value)
        print(f"{name}: {lost} of {KILLS.value} kills lost the checkpoint", flush=True)


if __name__ == "__main__":
    app.run(main)
