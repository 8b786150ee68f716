"""Finds the stored vocabulary of a lookup layer, and checks that the layer can take it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkpoint_io.bundle.entries import StoredTensor
from checkpoint_io.keras.private import derived
from checkpoint_io.keras.private.derived import IDF, VOCABULARY
from checkpoint_io.keras.private.file_layout import special_tokens
from checkpoint_io.keras.types import Layer
from checkpoint_io.keras.weights.assigning import WeightPairs
from checkpoint_io.restore.reader import Reader
from checkpoint_io.transfer.sources import objects
from checkpoint_io.transfer.targets import Match
from sharding_policies import dtypes


def read_whole(reader: Reader, key: str) -> NDArray[Any]:
    """Reads a whole tensor."""
    match = Match.as_stored(reader.tensors[key])
    reader.check(match.requests(match.box))
    values = np.empty(match.shape, match.dtype.numpy)
    reader.read(match.requests(match.box, values))
    return values


def add_vocabulary_text(
    pairs: WeightPairs, layer: Layer, scope: str, text: bytes, adapted: Mapping[str, NDArray[Any]]
) -> None:
    """Pairs a layer with the tokens in a `.keras` archive's text file, which has one a line."""
    lines = text.replace(b"\r\n", b"\n").split(b"\n") if text else []
    special = [str(token).encode() for token in special_tokens(layer)]
    name = f"{scope}/{VOCABULARY}"
    if lines[: len(special)] != special and lines:
        pairs.mismatched[name] = "it was saved with other mask or out-of-vocabulary tokens"
        return
    lines = lines[len(special) :]
    tokens = objects(lines, (len(lines),))
    if "string" not in str(layer.vocabulary_dtype):
        try:
            tokens = np.array([int(line) for line in lines], np.int64)
        except (ValueError, OverflowError):
            pairs.mismatched[name] = "its saved tokens are not integers"
            return
    add_vocabulary(pairs, layer, scope, {**adapted, VOCABULARY: tokens} if lines else adapted)


def add_vocabulary(
    pairs: WeightPairs, layer: Layer, scope: str, adapted: Mapping[str, NDArray[Any]]
) -> None:
    """Pairs a layer with tokens, idf weights or both, or records why they do not fit."""
    state = {**derived.adapted_state_of(layer), **adapted}
    if not adapted or VOCABULARY not in state:
        return
    name = f"{scope}/{VOCABULARY if VOCABULARY in adapted else IDF}"
    if problem := _problem(layer, state, IDF in adapted):
        pairs.mismatched[name] = problem
    else:
        pairs.adapted.append((layer, name, state))


def _problem(layer: Layer, state: Mapping[str, NDArray[Any]], has_idf: bool) -> str:
    stored = {k: StoredTensor(k, dtypes.lookup(v.dtype), v.shape, []) for k, v in state.items()}
    if problem := derived.adapted_state_problem(layer, stored):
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
