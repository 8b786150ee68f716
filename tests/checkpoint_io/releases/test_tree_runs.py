import shutil

import numpy as np
import pytest

import checkpoint_io as cio
from tests.checkpoint_io.releases import tree_runs
from tests.checkpoint_io.releases.tree_runs import arrays_at, mirrored_manager, save_mirrored
from tests.support.arrays import bits
from tests.support.files import inodes, on_disk


def assert_holds(place, steps):
    assert on_disk(f"mirrored/{place}") == steps
    for step in steps:
        prefix = f"mirrored/{place}/ckpt-{step}"
        assert cio.verify(prefix)
        np.testing.assert_equal(cio.load(prefix), arrays_at(step))


def test_a_mirrored_run_opens_whole():
    assert_holds("local", [3, 4])
    assert_holds("mirror", [1, 3, 4])
    manager = mirrored_manager()
    assert (manager.steps, manager.best_step) == ([1, 3, 4], 1)
    np.testing.assert_equal(manager.restore(), arrays_at(4))
    np.testing.assert_equal(manager.restore(step=1), arrays_at(1))


def test_the_local_folder_leads_to_the_best_step_in_the_mirror(run):
    assert "mirror/ckpt-1" in run("list", "mirrored/local")


def test_a_mirrored_run_goes_on_and_reuses_files_in_both_places(warnings_logged):
    manager = mirrored_manager()
    manager.restore()
    save_mirrored(manager, 5)
    assert_holds("local", [3, 4, 5])  # Each place keeps the best that it has.
    assert_holds("mirror", [1, 4, 5])
    for place in ("local", "mirror"):
        assert inodes(f"mirrored/{place}/ckpt-4") & inodes(f"mirrored/{place}/ckpt-5")
    assert not warnings_logged()


def test_a_mirrored_run_goes_on_from_its_mirror_alone(warnings_logged):
    shutil.rmtree("mirrored/local")
    manager = mirrored_manager()
    np.testing.assert_equal(manager.restore(), arrays_at(4))
    save_mirrored(manager, 5, 6)
    assert_holds("local", [5, 6])
    assert_holds("mirror", [1, 5, 6])
    assert not warnings_logged()


def described(tree):
    """The structure of a tree, and the type, dtype and bits of each leaf."""
    jax = pytest.importorskip("jax")
    leaves, structure = jax.tree.flatten({**tree, "key": jax.random.key_data(tree["key"])})
    leaves = [(type(leaf), np.asarray(leaf).dtype, bits(leaf)) for leaf in leaves]
    return structure, tree["key"].dtype, leaves


@pytest.mark.parametrize("step", [1, 2])
def test_a_tree_opens_whole(step):
    pytest.importorskip("jax")
    assert cio.verify(f"tree/ckpt-{step}")
    restored = tree_runs.tree_manager().restore(tree_runs.tree_at(0), step)
    assert described(restored) == described(tree_runs.tree_at(step))


def test_a_run_of_trees_goes_on():
    pytest.importorskip("jax")
    manager = tree_runs.tree_manager()
    tree = manager.restore(tree_runs.tree_at(0))
    manager.save(tree["step"] + 1, tree)
    assert manager.steps == on_disk("tree") == [2, 3]
    assert described(manager.restore(tree_runs.tree_at(0))) == described(tree_runs.tree_at(2))
