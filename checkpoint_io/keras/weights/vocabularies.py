"""Reads a lookup layer's vocabulary from a `.keras` file, and checks that the layer can take it."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkpoint_io.bundle.entries import StoredTensor
from checkpoint_io.formats.keras_files import KerasReader
from checkpoint_io.formats.keras_graph import IDF, VOCABULARY
from checkpoint_io.formats.keras_structure import IDF_ENTRY, VOCABULARY_FILE
from checkpoint_io.keras.private import assets
from checkpoint_io.keras.private.file_layout import special_tokens
from checkpoint_io.keras.types import Layer
from checkpoint_io.restore.filling import fill_new
from checkpoint_io.transfer.sources import objects
from checkpoint_io.transfer.targets import Match, NewArray
from sharding_policies import dtypes

_State = dict[str, NDArray[Any]]


def stored_vocabulary(reader: KerasReader, path: str, layer: Layer) -> tuple[_State, bool, str]:
    """The layer's new state, whether the file has its tokens, and why they do not fit."""
    stored: _State = {}
    if (tensor := reader.tensors.get(posixpath.join(path, "vars", IDF_ENTRY))) is not None:
        fill_new(reader, [target := NewArray(match := Match.as_stored(tensor), match.box)])
        stored[IDF] = target.array
    read = reader.assets.get(posixpath.join(path, VOCABULARY_FILE))
    if read is not None and (text := read()):
        lines = text.replace(b"\r\n", b"\n").split(b"\n")
        special = [str(token).encode() for token in special_tokens(layer)]
        if lines[: len(special)] != special:
            return {}, False, "it was saved with other mask or out-of-vocabulary tokens"
        if lines := lines[len(special) :]:
            stored[VOCABULARY] = objects(lines, (len(lines),))
        if lines and "string" not in str(layer.vocabulary_dtype):
            try:
                stored[VOCABULARY] = np.array([int(line) for line in lines], np.int64)
            except (ValueError, OverflowError):
                return {}, False, "its saved tokens are not integers"
    state = {**assets.adapted_state_of(layer), **stored}
    if not stored or VOCABULARY not in state:
        return {}, False, ""
    return state, VOCABULARY in stored, _problem(layer, state, IDF in stored)


def _problem(layer: Layer, state: Mapping[str, NDArray[Any]], has_idf: bool) -> str:
    stored = {k: StoredTensor(k, dtypes.lookup(v.dtype), v.shape, []) for k, v in state.items()}
    if problem := assets.adapted_state_problem(layer, stored):
        return problem
    tokens = state[VOCABULARY].tolist()
    if len(set(tokens)) < len(tokens):
        return "its saved vocabulary has a token twice"
    if has_idf != (layer.output_mode == "tf_idf"):
        return "it was saved with another output_mode"
    sizes = len(tokens) + len(special_tokens(layer)), layer.max_tokens
    if has_idf and len(state[IDF]) not in sizes:
        return f"it has {len(state[IDF]):,} saved idf weights for {sizes[0]:,} tokens"
    return ""
