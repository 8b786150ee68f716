"""Converts among checkpoints, safetensors and .npz, and from Keras's files, by their endings."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence

from checkpoint_io.bundle.entries import StoredTensor
from checkpoint_io.errors import CheckpointError, Fault, explained
from checkpoint_io.formats import keras_files, npz_files, safetensors_files
from checkpoint_io.formats.keras_graph import KERAS_STATE, TRAINING_STATE, is_seed
from checkpoint_io.manager.finding import expand, open_bundle
from checkpoint_io.pairing.rules import RestoreRules
from checkpoint_io.restore.reader import Reader
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.storage import Location, locate, scheme_of
from checkpoint_io.tools import naming, resharding
from checkpoint_io.transfer.targets import Match
from sharding_policies import MaxShardSizePolicy, ShardingPolicy, log
from sharding_policies.errors import listing

_SAFETENSORS = (safetensors_files.ENDING, safetensors_files.INDEX_ENDING)
_TOKEN_COUNTS = re.compile(r"token_(document_)?counts/\.ATTRIBUTES/table-(keys|values)$")
_NOT_WRITTEN = (
    ".keras",
    ".h5",
    ".hdf5",
    ".weights.json",
    ".npy",
    ".pt",
    ".pth",
    ".bin",
    ".onnx",
    ".index",
)


@contextlib.contextmanager
def open_any(path: str, settings: Settings, scratch: str | None = None) -> Iterator[Reader]:
    """Opens a checkpoint, safetensors files or their folder, an .npz or a Keras file."""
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
        with safetensors_files.open_files(place, settings, scratch) as reader:
            yield reader
    elif place.path.endswith(npz_files.ENDING):
        _require_local(place)
        with npz_files.open_archive(place, settings, scratch) as reader:
            yield reader
    elif keras_files.is_keras_file(path):
        with keras_files.open_file(path, settings, scratch) as reader:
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
    names: bool = False,
) -> tuple[int, list[str]]:
    """Returns how many tensors it wrote, and the files, or the prefix, that hold them."""
    target = locate(expand(destination), settings.storage_options)
    if target.path.endswith(_NOT_WRITTEN):
        raise CheckpointError(
            f"{destination}: write to a prefix, a .safetensors or an .npz.",
            Fault.BAD_PATH,
        )
    folder = os.path.dirname(target.path)
    with open_any(source, settings, folder if os.path.isdir(folder) else None) as reader:
        if not target.path.endswith((*_SAFETENSORS, npz_files.ENDING)):
            resharding.check_destination(target, overwrite)
            layout, sources = resharding.plan_copy(
                reader, policy, rules, drop_optimizer, names=names
            )
            resharding.write_copy(reader, target, layout, sources)
            return len(sources), [target.path]
        _require_local(target)
        matches = _portable(reader, resharding.select(reader, rules, drop_optimizer, names), rules)
        if names:
            matches = naming.under_names(matches, rules)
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


def _portable(reader: Reader, matches: Sequence[Match], rules: RestoreRules | None) -> list[Match]:
    """Leaves out what we save beside a Keras model's weights, and other formats cannot use."""
    kept, vocabularies = [], []
    is_chosen = rules is not None and rules.include is not None
    for match in matches:
        key, is_text = match.stored.key, match.dtype.name == "string"
        if is_text and KERAS_STATE in key:
            vocabularies.append(naming.name_of(match.stored))
        elif not _is_training_state(reader, match.stored) or (is_chosen and not is_text):
            kept.append(match)
    if vocabularies:
        log.warning("Leaving out %s, since this format holds no strings.", listing(vocabularies))
    return kept


def _is_training_state(reader: Reader, tensor: StoredTensor) -> bool:
    """What the callback needs to resume, and the emptied tables in which `adapt` counts tokens."""
    first = tensor.key.partition("/")[0]
    if TRAINING_STATE in reader.tensors and (
        first in (TRAINING_STATE, "save_counter")
        or (KERAS_STATE in tensor.key and is_seed(tensor.key))
    ):
        return True
    return tensor.shape == (0,) and bool(_TOKEN_COUNTS.search(tensor.key))


def _require_local(place: Location) -> None:
    if scheme_of(place.path):
        raise CheckpointError(f"{place.path}: this format needs a local path.", Fault.BAD_PATH)
