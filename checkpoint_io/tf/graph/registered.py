"""Objects with a registered saver, which write and read bundles with TensorFlow's own ops."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from checkpoint_io.errors import CheckpointError, Fault, explained
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.restore.stored_source import StoredSource
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.storage import Location, locate, scheme_of
from checkpoint_io.tf.private import internals
from checkpoint_io.tf.variables import tensors
from checkpoint_io.transfer.sources import Source
from sharding_policies import dtypes
from sharding_policies.tensors import pinned, with_details

Registered = Mapping[str, Mapping[str, Any]]


def require_reachable(savers: Registered, prefix: str) -> None:
    """Refuses a place that TensorFlow's own ops cannot reach."""
    if savers and scheme_of(prefix):
        raise CheckpointError(
            f"The registered saver {next(iter(savers))} uses TensorFlow's own ops, so it works "
            f"with local paths only, not with {scheme_of(prefix)}://.",
            Fault.BAD_PATH,
        )


def run_savers(
    savers: Registered, location: Location, settings: Settings, cleanup: contextlib.ExitStack
) -> list[Source]:
    """Has each saver write its bundles, and returns their tensors to go through the policy."""
    require_reachable(savers, location.path)
    sources: list[Source] = []
    for name, trackables in savers.items():
        with explained("save", location.path):
            os.makedirs(os.path.dirname(location.path), exist_ok=True)
        prefix = _prefix_tensor(f"{location.path}-{name}")
        written = internals.get_save_function(name)(trackables=trackables, file_prefix=prefix)
        for result in tf.nest.flatten([] if written is None else written):
            if not tf.is_tensor(result) or result.dtype != tf.string:
                raise ValueError(f"The registered saver {name} returned {result!r}, not a prefix.")
            for path in tensors.to_array(result).flat:
                bundle = locate(path)
                cleanup.callback(_delete, bundle)
                sources += _sources(BundleReader(bundle, settings))
    return sources


def run_restorers(savers: Registered, prefix: str) -> None:
    """Has each saver restore its objects from the checkpoint."""
    for name, trackables in savers.items():
        restore = internals.get_restore_function(name)
        restore(trackables=trackables, merged_prefix=_prefix_tensor(prefix))


def _prefix_tensor(prefix: str) -> Any:
    with tf.device(tensors.host_device()):
        return tf.constant(os.fsencode(prefix))


def _delete(bundle: Location) -> None:
    with explained("remove", bundle.path):
        bundle.storage.delete(bundle.path)


def _sources(reader: BundleReader) -> list[Source]:
    sources: list[Source] = []
    for match in Matcher(reader, None).match_all():
        for source in StoredSource.of_pieces(reader, match):
            source.info = with_details(source.info, task=internals.local_task())
            if not dtypes.BY_NAME[source.info.dtype].stock_joins:
                source.info = pinned(source.info, "a registered saver reads it with stock ops")
            sources.append(source)
    return sources
