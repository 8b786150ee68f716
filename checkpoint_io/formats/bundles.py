"""TensorFlow's own format, the tensor bundle."""

from __future__ import annotations

from checkpoint_io.formats.labels import stored_labels
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.storage import PathLike, locate


def open_prefix(prefix: PathLike, settings: Settings) -> BundleReader:
    """Opens the checkpoint at this very prefix. Its tensors can be given their weights' names."""
    return BundleReader(locate(prefix, settings.storage_options), settings, stored_labels)
