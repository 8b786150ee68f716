"""Converts among TensorFlow checkpoints, safetensors and .npz, by the paths' endings."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from checkpoint_io.convert import npz_files, resharding, safetensors_files
from checkpoint_io.errors import CheckpointError, Fault, explained
from checkpoint_io.manager.finding import expand, open_bundle
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.restore.rules import RestoreRules
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.save.job import SaveJob
from checkpoint_io.storage import Location, locate, scheme_of
from sharding_policies import MaxShardSizePolicy, ShardingPolicy
from sharding_policies.errors import printable

_SAFETENSORS = (safetensors_files.ENDING, safetensors_files.INDEX_ENDING)
_NOT_WRITTEN = (".keras", ".h5", ".hdf5", ".npy", ".pt", ".pth", ".bin", ".onnx", ".index")


@contextlib.contextmanager
def open_any(path: str, settings: Settings, scratch: str | None = None) -> Iterator[BundleReader]:
    """Opens a checkpoint, safetensors files or their folder, or an .npz archive."""
    place = locate(expand(path), settings.storage_options)
    if os.path.isdir(place.path):
        with explained("list", place.path):
            names = os.listdir(place.path)
        found = [n for n in names if n.endswith(_SAFETENSORS[1])] or [
            n for n in names if n.endswith(_SAFETENSORS)
        ]
        if len(found) == 1 and not any(name.endswith(".index") for name in names):
            place = Location(place.storage, os.path.join(place.path, found[0]))
    if place.path.endswith(_SAFETENSORS):
        yield safetensors_files.open_files(place, settings)
    elif place.path.endswith(npz_files.ENDING):
        _require_local(place)
        with npz_files.open_archive(place, settings, scratch) as reader:
            yield reader
    else:
        yield open_bundle(path, settings)


def convert(
    source: str,
    destination: str,
    policy: ShardingPolicy | None,
    rules: RestoreRules | None,
    drop_optimizer: bool,
    overwrite: bool,
    settings: Settings,
) -> tuple[int, list[str]]:
    """Returns how many tensors it wrote, and the files, or the prefix, that hold them."""
    target = locate(expand(destination), settings.storage_options)
    if target.path.endswith(_NOT_WRITTEN):
        raise CheckpointError(
            f"{printable(destination)}: write to a prefix, a .safetensors or an .npz.",
            Fault.BAD_PATH,
        )
    folder = os.path.dirname(target.path)
    with open_any(source, settings, folder if os.path.isdir(folder) else None) as reader:
        if not target.path.endswith((*_SAFETENSORS, npz_files.ENDING)):
            resharding.check_destination(target, overwrite)
            layout, sources = resharding.plan_copy(reader, policy, rules, drop_optimizer)
            resharding.write_copy(reader, SaveJob(target, layout, sources, settings))
            return len(sources), [target.path]
        _require_local(target)
        matches = resharding.select(reader, rules, drop_optimizer)
        reader.check(request for match in matches for request in match.requests(match.box))
        if target.path.endswith(npz_files.ENDING):
            if policy is not None:
                raise CheckpointError("An .npz is one file, so it takes no policy.", Fault.BAD_PATH)
            return len(matches), npz_files.write_archive(reader, matches, target, overwrite)
        if policy is not None and type(policy) is not MaxShardSizePolicy:
            raise CheckpointError(
                "safetensors files are sharded by --max-shard-size only.", Fault.BAD_PATH
            )
        cap = None if policy is None else policy.max_shard_size
        return len(matches), safetensors_files.write_files(reader, matches, target, cap, overwrite)


def _require_local(place: Location) -> None:
    if scheme_of(place.path):
        raise CheckpointError(
            f"{printable(place.path)}: this format needs a local path.", Fault.BAD_PATH
        )
