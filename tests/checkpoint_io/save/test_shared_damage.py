"""Damage, faults and other writers, between one incremental save and the next."""

import errno
import os
import shutil
import sys

import numpy as np
import pytest
import tensorflow as tf

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.save.reuse.auditing import AUDIT_PERIOD
from checkpoint_io.storage import damage_notes, locate
from checkpoint_io.storage.local.store import LocalStorage
from tests.support.arrays import MIB, bits, noise
from tests.support.commits import Tripwire
from tests.support.files import VALUE, data_files, flip, inodes, rot
from tests.support.incremental import assert_holds, model, reused, save
from tests.support.processes import run_python
from tests.support.stock import stock_load


def test_every_block_is_checked_once_in_an_audit_period(prefix, monkeypatch):
    arrays, policy, reads = {"w": noise([40 * MIB], "u1")}, sp.MaxShardSizePolicy("7MiB"), []
    read_from_storage = LocalStorage.read_from_storage

    def record(self, path, offset, size, scratch):
        reads[-1].append((os.stat(path).st_ino, offset, size))
        return read_from_storage(self, path, offset, size, scratch)

    save(prefix, arrays, policy=policy)
    monkeypatch.setattr(LocalStorage, "read_from_storage", record)
    for _ in range(AUDIT_PERIOD):
        reads.append([])
        save(prefix, arrays, policy=policy)
    every = [read for own in reads for read in own]
    assert sum(size for *_, size in set(every)) == len(every) * MIB == 40 * MIB
    assert max(map(len, reads)) == 2


@pytest.mark.parametrize("offset", [5, 2 * MIB + 5, -1], ids=["table", "later block", "strings"])
def test_silent_damage_is_written_again_within_an_audit_period(offset, prefix, warnings_logged):
    arrays = {**model(800), "words": np.array([b"some", b"text"], object)}
    (path,) = data_files(save(prefix, arrays))
    rot(path, offset % os.path.getsize(path))
    for _ in range(AUDIT_PERIOD):
        save(prefix, arrays)
    assert_holds(prefix, arrays)
    assert sum("written again from memory" in text for text in warnings_logged()) == 1


def test_damage_at_a_new_cut_gets_no_fresh_checksum(prefix):
    arrays = {"table": noise([4000, 777], "i4")}
    rot(data_files(save(prefix, arrays))[0], 2 * MIB + 5000)
    arrays["table"][0] += 1
    assert not any(reused(save(prefix, arrays)))
    assert_holds(prefix, arrays)


def corrupt_index(prefix):
    flip(prefix + ".index", 20)


def write_to_file(prefix):
    flip(data_files(prefix)[0], 3 * MIB)
    later = os.path.getmtime(prefix + ".index") + 1  # The clock of a file system is coarse.
    os.utime(data_files(prefix)[0], (later, later))


@pytest.mark.parametrize(
    "damage",
    [
        corrupt_index,
        write_to_file,
        lambda prefix: os.remove(prefix + ".index"),
        lambda prefix: os.remove(data_files(prefix)[0]),
        lambda prefix: os.truncate(data_files(prefix)[0], MIB),
    ],
)
def test_visible_damage_is_never_reused(damage, tmp_path, warnings_logged):
    arrays = model(1000)
    damage(a := save(tmp_path / "a", arrays))
    b = save(tmp_path / "b", arrays, a)
    assert (reused(b), len(warnings_logged())) == ([False], 2)
    assert_holds(b, arrays)


def test_a_full_save_is_checked_whole_before_it_is_reused(tmp_path):
    arrays = model(1000)
    a = cio.save(str(tmp_path / "a"), arrays)
    rot(data_files(a)[0], 3 * MIB)
    assert not cio.verify(a)
    assert not (tmp_path / damage_notes.NAME).exists()
    assert_holds(save(tmp_path / "b", arrays, a), arrays)


def test_damage_found_in_one_folder_reaches_the_links_in_another(tmp_path):
    arrays = model(1000)
    a = cio.save(str(tmp_path / "start" / "a"), arrays)
    b = save(tmp_path / "run" / "b", arrays, a)
    rot(data_files(a)[0], MIB)
    for path in (*data_files(b), b + ".index"):  # The clock of a file system is coarse.
        os.utime(path, (os.path.getmtime(path) - 1,) * 2)
    assert not cio.verify(a)
    assert_holds(save(b, arrays), arrays)


@pytest.mark.parametrize(
    ("first", "finder"),
    [
        (save, "assert cio.verify(p)"),
        (cio.save, "cio.load(p)"),
        (save, "cio.open_checkpoint(p).read('table')"),
    ],
)
def test_damage_that_another_process_found_in_an_older_checkpoint(first, finder, tmp_path):
    arrays = model(1000)
    a = first(str(tmp_path / "a"), arrays)
    b = save(tmp_path / "b", arrays, a)
    rot(data_files(a)[0], MIB)
    script = f"import sys, checkpoint_io as cio; p = sys.argv[1]; {finder}"
    assert run_python(script, a, check=False).returncode
    c = save(tmp_path / "other" / "c", arrays, b)
    d = save(tmp_path / "d", arrays, b)
    assert not inodes(a) & (inodes(c) | inodes(d))
    assert_holds(d, arrays)
    assert reused(save(tmp_path / "e", arrays, d)) == [True]


def test_this_process_remembers_damage_if_the_damage_note_cannot_be_written(prefix, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "read-only")

    arrays = model(1000)
    rot(data_files(save(prefix, arrays))[0], MIB)
    monkeypatch.setattr(LocalStorage, "update", refuse)
    with pytest.raises(cio.CorruptCheckpointError):
        cio.load(prefix)
    assert_holds(save(prefix, arrays), arrays)
    assert reused(save(prefix, arrays)) == [True]


def test_a_damage_note_in_a_store_causes_one_full_save(moto_store):
    arrays, where = model(9), {"storage_options": moto_store.options}
    a = save(moto_store.folder + "/a", arrays, **where)
    damage_notes.record(locate(a, moto_store.options).storage, a)
    assert reused(save(a, arrays, **where), **where) == [False]
    assert reused(save(a, arrays, **where), **where) == [True]


def test_after_a_fall_back_no_file_of_the_damaged_checkpoint_is_reused(tmp_path):
    def start():
        checkpoint = cio.Checkpoint(a=tf.Variable(noise([MIB], "i4")), b=tf.Variable([0] * 9999))
        options = cio.CheckpointOptions(incremental=True)
        return checkpoint, cio.CheckpointManager(checkpoint, str(tmp_path), 9, options=options)

    checkpoint, manager = start()
    first = manager.save()
    checkpoint.b.assign([1] * 9999)
    second, third = manager.save(), manager.save()
    rot(data_files(second)[1], 99)
    assert start()[1].restore_or_initialize() == first
    checkpoint, manager = start()
    checkpoint.b.assign([1] * 9999)
    last = manager.save(4)
    assert not inodes(last) & inodes(third)
    assert bits(stock_load(last)["b" + VALUE]) == bits(checkpoint.b)


@pytest.mark.parametrize("deleted", [False, True])
def test_a_base_that_is_replaced_or_deleted_before_any_operation(deleted, tmp_path):
    arrays, calls = model(9), []
    others = {key: np.zeros_like(array) for key, array in arrays.items()}
    for step in range(1000):
        a = save(tmp_path / str(step) / "a", arrays)
        calls.clear()

        def interfere(name, _, step=step, a=a):
            calls.append(name)
            if len(calls) == step + 1:
                LocalStorage().delete(a) if deleted else save(a, others)

        with Tripwire(interfere):
            b = save(tmp_path / "new" / "b", arrays, a)
        assert_holds(b, arrays)
        if "link" in calls[: max(step - 2, 0)]:
            break
    assert step > 5


def versions():
    old = {"frozen": noise([999], "i4"), "trained": np.zeros(9, "i4")}
    return old, {**old, "trained": old["trained"] + 1}


def holds_new(prefix):
    old, new = versions()
    is_new = os.path.exists(prefix + ".index") and bool(cio.load(prefix)["trained"][0])
    if os.path.exists(prefix + ".index"):
        assert_holds(prefix, new if is_new else old)
    return is_new


def save_old_version(prefix):
    """The old version in two files, which is as many as the new one takes."""
    old, _ = versions()
    save(prefix, {**old, "trained": old["trained"] - 1})
    return save(prefix, old)


@pytest.mark.parametrize(
    "name", ["b", pytest.param("a", marks=pytest.mark.slow)], ids=["beside its base", "over it"]
)
def test_dying_before_any_operation_loses_nothing(name, tmp_path):
    live, copies, (_, new) = tmp_path / "live", [], versions()
    a = save_old_version(live / "a")
    with Tripwire(lambda *_: copies.append(shutil.copytree(live, tmp_path / str(len(copies))))):
        save(live / name, new, a, durable=True)
    assert reused(str(live / name)) == [True, False]
    found = []
    for folder in copies:
        found.append(holds_new(str(folder / name)))
        assert_holds(save(folder / "next", new, folder / "a"), new)
        assert holds_new(str(folder / "a")) == (found[-1] and name == "a")
        assert not list(folder.glob(".shardwright-*"))
    assert found == sorted(found)
    assert set(found) == {False, True}


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("b", OSError(errno.EIO, "injected")),
        pytest.param("a", OSError(errno.EIO, "injected"), marks=pytest.mark.slow),
        pytest.param("a", KeyboardInterrupt(), marks=pytest.mark.slow),
    ],
    ids=["beside its base", "over it", "Ctrl-C"],
)
def test_a_fault_at_every_operation(name, error, tmp_path):
    calls, failed, (_, new) = [], 0, versions()
    for step in range(1000):
        folder = tmp_path / str(step)
        a, raised = save_old_version(folder / "a"), False
        calls.clear()

        def fail(name, _, step=step):
            calls.append(name)
            if len(calls) == step + 1:
                raise error

        try:
            with Tripwire(fail):
                save(folder / name, new, a, durable=True)
        except (cio.CheckpointError, KeyboardInterrupt):
            raised = True
        if len(calls) <= step:
            break
        is_new = holds_new(str(folder / name))
        assert is_new or raised
        assert holds_new(a) == (is_new and name == "a")
        if not is_new:
            failed += 1
            assert len({*os.listdir(folder)} - {".shardwright-lock"}) == 3
    assert failed > 15


@pytest.mark.skipif(sys.platform != "linux", reason="Linux has this call")
def test_a_durable_save_syncs_what_it_takes_from_one_that_was_not(tmp_path, monkeypatch):
    synced, a = set(), save(tmp_path / "a", model(9))
    monkeypatch.setattr(os, "fdatasync", lambda fd: synced.add(os.fstat(fd).st_ino))
    save(tmp_path / "b", model(9), a, durable=True)
    assert synced == inodes(a)


@pytest.mark.slow
def test_a_short_run_of_the_kill_harness():
    script = """
        from harness import kills
        kills.preload(["incremental"])
        print(kills.count_losses("incremental", 5))
    """
    assert run_python(script).stdout == "0\n"
