"""Readers of a local folder that was wiped or is stale, who have not been given its mirror."""

import json
import shutil

import keras
import numpy as np
import pytest

import checkpoint_io as cio
from checkpoint_io.cli.main import main
from tests.support.mirror import stalled

LOSSES = [0.5, 0.1, 0.6, 0.7, 0.4, 0.8, 0.9]


def new_model():
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mse", run_eagerly=True)
    return model


def fit(places, losses, tag=0, **settings):
    """After each epoch the one weight is `tag` plus the number of the epoch."""

    def set_scores(epoch, logs):
        model.set_weights([np.full((1, 1), tag + epoch + 1)])
        logs["own_loss"] = losses[epoch]

    settings = {"monitor": "own_loss", "max_to_keep": 2, "mirror": places.mirror, **settings}
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=set_scores),
        cio.ShardedCheckpoint(places.local, **settings),
    ]
    model = new_model()
    model.fit(np.zeros((1, 1)), np.zeros(1), epochs=len(losses), callbacks=callbacks, verbose=0)


def loaded_weight(folder, which="best"):
    cio.load_weights(model := new_model(), folder, which)
    return model.get_weights()[0].item()


def across_a_wipe(places, **settings):
    fit(places, LOSSES[:4], **settings)
    places.wipe()
    fit(places, LOSSES, **settings)


def test_readers_of_the_folder_learn_that_the_best_is_in_the_mirror(places, capsys):
    across_a_wipe(places)
    assert loaded_weight(places.local) == 2
    assert cio.TreeManager(places.local, 2, metric="own_loss").best_step == 2
    with pytest.raises(cio.CheckpointError, match=r"only its mirror has .*ckpt-2"):
        cio.average(places.local, places.local / "mean", best=2)
    assert main(["list", str(places.local), "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["only_in_mirror"] == [f"{places.mirror}/ckpt-2"]
    assert "only its mirror has" in err

    fit(places, [*LOSSES, 0], monitor=None)
    assert loaded_weight(places.local) == 2
    away = places.mirror.rename(places.mirror.with_name("away"))
    with pytest.raises(cio.CheckpointError, match="That save is no longer there"):
        loaded_weight(places.local)
    shutil.copytree(away, places.local, dirs_exist_ok=True)
    assert loaded_weight(places.local) == 2


def test_a_folder_with_no_score_finds_the_best_in_the_mirror(places):
    across_a_wipe(places, save_best_only=True, max_to_keep=1)
    assert loaded_weight(places.local) == 2


def test_a_restart_that_saves_nothing_still_points_to_the_mirror(places, tmp_path):
    fit(places, LOSSES[:1])
    shutil.copytree(places.local, tmp_path / "stale")
    fit(places, LOSSES)
    places.wipe()
    (tmp_path / "stale").rename(places.local)
    fit(places, LOSSES)
    assert (loaded_weight(places.local), loaded_weight(places.local, "latest")) == (2, 7)
    with pytest.raises(cio.CheckpointError, match=r"only its mirror has .*ckpt-7"):
        cio.average(places.local, tmp_path / "mean", last=1)
    fit(places, [0.5, 0.3], tag=100, mirror=None)  # It goes on from the stale folder alone.
    assert (loaded_weight(places.local), loaded_weight(places.local, "latest")) == (102, 102)


def test_a_restore_writes_the_mirror_only_file_before_any_copy(places):
    fit(places, LOSSES[:4])
    places.wipe()
    with stalled():
        cio.TreeManager(places.local, 2, mirror=places.mirror).restore()
        assert loaded_weight(places.local) == 2


def test_a_fresh_start_without_the_mirror_outdates_the_mirror_only_file(places):
    across_a_wipe(places)
    fit(places, [0.9, 0.7, 0.8], tag=100, resume=False, mirror=None)
    assert loaded_weight(places.local) == 102


def test_a_stale_disk_does_not_revive_what_a_fresh_start_discarded(places, tmp_path):
    fit(places, LOSSES[:4])
    shutil.copytree(places.local, tmp_path / "stale")
    losses = [0.9, 0.8, 0.8, 0.7, 0.8, 0.8, 0.8]
    fit(places, losses[:-1], tag=100, resume=False)
    places.wipe()
    (tmp_path / "stale").rename(places.local)
    fit(places, losses, tag=100)
    assert (loaded_weight(places.local), loaded_weight(places.mirror)) == (104, 104)
