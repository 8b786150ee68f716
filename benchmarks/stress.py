"""A long run of the stress test. Run: python -m benchmarks.stress"""

from absl import app, flags, logging

from harness import stress

STEPS = flags.DEFINE_integer("steps", 5000, "How many operations to run.")
SEED = flags.DEFINE_integer("seed", 0, "The seed of their order.")


def main(_):
    logging.set_verbosity(logging.WARNING)
    counts = stress.run(STEPS.value, SEED.value)
    summary = ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))
    print(f"{summary}: every bit was right")


if __name__ == "__main__":
    app.run(main)
