"""Two runs of a `TreeManager`. As a script, this writes their folders in the current one."""

import shutil

import numpy as np

import checkpoint_io as cio
import sharding_policies as sp


def arrays_at(step):
    return {"frozen": np.arange(100, dtype="i4"), "trained": np.full((4, 5), step, "f4")}


def mirrored_manager():
    policy = sp.MaxShardSizePolicy(256)
    return cio.TreeManager(
        "mirrored/local", 2, keep_best=1, policy=policy, incremental=True, mirror="mirrored/mirror"
    )


def save_mirrored(manager, *steps):
    """The first step has the best loss."""
    for step in steps:
        manager.save(step, arrays_at(step), {"loss": step})
        manager.sync()


def tree_at(step):
    import jax

    kernel = jax.numpy.arange(6, dtype="bfloat16").reshape(2, 3) + step
    return {
        "layers": [{"kernel": kernel}, (np.full(3, step, "i2"), None)],
        "key": jax.random.wrap_key_data(np.array([7, step], "u4")),
        "step": step,
        "rate": step / 10,
        "is_even": step % 2 == 0,
        "name": f"étape {step}",
    }


def tree_manager():
    return cio.TreeManager("tree", 2)


if __name__ == "__main__":
    save_mirrored(mirrored_manager(), 1, 2)
    shutil.rmtree("mirrored/local")  # So that only the mirror has the best step.
    manager = mirrored_manager()
    manager.restore()
    save_mirrored(manager, 3, 4)

    manager = tree_manager()
    for step in (1, 2):
        manager.save(step, tree_at(step))
