"""A run's best checkpoint outlasts mistaken restarts and damage."""

import pytest

import checkpoint_io as cio


def run(folder, losses, **rules):
    """Saves under each number of `losses`, and returns the numbers that are then on disk."""
    manager = cio.TreeManager(folder, **{"max_to_keep": 1, **rules})
    for number, loss in losses.items():
        manager.save(number, {"v": 1.0}, metrics={"loss": loss, "error": -loss})
    return sorted(int(path.name.split(".")[0][5:]) for path in folder.glob("*.index"))


@pytest.mark.parametrize("later", [{}, {"keep_best": 1, "mode": "max", "keep_every": 100}])
def test_other_rules_spare_what_the_earlier_ones_chose(tmp_path, caplog, later):
    assert run(tmp_path, {1: 0.1, 2: 0.5, 3: 0.6}, keep_best=1, keep_every=2) == [1, 2, 3]
    assert run(tmp_path, {5: 0.7, 7: 0.8}, **later) == [1, 2, 7]
    assert "have changed" in caplog.text


def test_the_earlier_rules_do_not_choose_the_first_save_under_the_new_ones(tmp_path):
    run(tmp_path, {1: 0.5}, keep_best=1)
    assert run(tmp_path, {2: 0.1, 3: 0.9}) == [1, 3]


def test_a_best_without_its_data_displaces_no_other(tmp_path):
    run(tmp_path, {1: 0.1, 2: 0.9}, keep_best=1)
    (tmp_path / "ckpt-1.data-00000-of-00001").unlink()
    assert run(tmp_path, {3: 0.2, 4: 0.6}, keep_best=1) == [3, 4]


def test_an_average_does_not_reach_back_past_a_new_start(tmp_path):
    run(tmp_path / "run", {8: 0.1, 12: 0.1, 4: 0.1}, max_to_keep=3)
    with pytest.raises(cio.CheckpointError, match="from its last start"):
        cio.average(tmp_path / "run", tmp_path / "mean", last=2)


def test_a_best_that_was_saved_twice_in_a_store_stays(moto_store):
    manager = cio.TreeManager(moto_store.folder, 1, keep_best=1, storage_options=moto_store.options)
    for number, loss in [(1, 0.2), (1, 0.1), (2, 0.5), (3, 0.6)]:
        manager.save(number, {"v": 1.0}, metrics={"loss": loss})
    assert manager.best_step == 1
    assert cio.verify(f"{moto_store.folder}/ckpt-1", storage_options=moto_store.options).ok
