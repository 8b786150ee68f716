"""Notes which generator each of JAX's typed random keys is for, since their bits do not say."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from checkpoint_io.api import frameworks
from checkpoint_io.errors import CorruptCheckpointError
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.transfer.targets import Match

# The header's metadata maps text to text, and goes along into safetensors files.
_START = "jax.random.key:"


def metadata(leaves: Mapping[str, Any]) -> str:
    """The metadata for the header of a checkpoint of these leaves."""
    kinds = {_START + key: str(v.dtype) for key, v in leaves.items() if frameworks.is_key(v)}
    return json.dumps({"format": "tf", **kinds}) if kinds else ""


def misfits(
    reader: BundleReader, matches: Mapping[str, Match], like: Mapping[str, Any]
) -> dict[str, str]:
    """The problem with each key that was saved for another generator than the wanted one."""
    wanted = {key: str(like[key].dtype) for key in matches if frameworks.is_key(like[key])}
    if not wanted:
        return {}
    try:
        noted = dict(json.loads(reader.header.metadata or "{}"))
    except (ValueError, TypeError, RecursionError):
        message = f"{reader.prefix} is damaged: its metadata does not parse."
        raise CorruptCheckpointError(message) from None
    return {
        key: f"saved as {saved}, but wanted as {kind}, which draws other numbers"
        for key, kind in wanted.items()
        if (saved := noted.get(_START + matches[key].stored.key, kind)) != kind
    }
