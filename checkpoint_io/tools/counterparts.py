"""Finds each tensor's counterpart in another checkpoint, even where keys are only positions."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Hashable, Mapping

from checkpoint_io.bundle.entries import OBJECT_GRAPH_KEY, StoredTensor
from checkpoint_io.formats import keras_names
from checkpoint_io.pairing import name_pairs
from checkpoint_io.restore.object_graph import VALUE_SUFFIX
from checkpoint_io.restore.reader import Reader
from checkpoint_io.tools.copying import name_of

_POSITIONAL = re.compile(r"(^|/)(layer(_with_weights)?-)?[0-9]+(/|$)")
Tensors = dict[str, StoredTensor]


def find(a: Reader, b: Reader) -> dict[str, str]:
    """The key in `b` for each key in `a` that has a counterpart."""
    a.attach_names()
    b.attach_names()
    search = _Search(a, b)
    if not all(any(t.label.name for t in reader.tensors.values()) for reader in (a, b)):
        search.by(lambda tensor: tensor.key)
    search.by(lambda tensor: None if _POSITIONAL.search(_path(tensor)) else _path(tensor))
    search.by_name(any_key=not all(OBJECT_GRAPH_KEY in reader.tensors for reader in (a, b)))
    search.by(lambda tensor: None if _is_slot(tensor) else _path(tensor))
    if a.has_positional_keys or b.has_positional_keys:
        search.by_layer(*search.names)
        search.by_layer(_attributes(a), _attributes(b))
        search.take(name_pairs.pair_equal(_optimizer_places(a), _optimizer_places(b)))
    search.slots()
    return search.pairs


def _path(tensor: StoredTensor) -> str:
    """A key that does not depend on what is frozen."""
    return tensor.label.plain_key or tensor.key


def _is_slot(tensor: StoredTensor) -> bool:
    """Whether a tensor is optimizer state that is named after a weight."""
    name = tensor.label.name
    return name.startswith("optimizer/") and name.count("/") > 1 and name != tensor.key


class _Search:
    """The pairs so far, and the tensors that are left on each side."""

    def __init__(self, a: Reader, b: Reader) -> None:
        self._all = a.tensors, b.tensors
        self._a, self._b = (
            {key: t for key, t in side.items() if key != OBJECT_GRAPH_KEY} for side in self._all
        )
        self._b_names = {key: name_of(tensor) for key, tensor in self._b.items()}
        own = {key: name_of(tensor) for key, tensor in self._a.items()}
        self._a_names = name_pairs.renumbered(own, self._b_names.values())
        # In tensors with no label, such as "layer_1/w", the numbers are the user's.
        if not any(t.label.name for side in self._all for t in side.values()):
            self._a_names = own
        self.names = self._a_names, self._b_names
        self.pairs: dict[str, str] = {}

    def take(self, pairs: Mapping[str, str]) -> None:
        for key, other in pairs.items():
            if key in self._a and other in self._b:
                self.pairs[key] = other
                del self._a[key], self._b[other]

    def by(self, mark: Callable[[StoredTensor], Hashable]) -> None:
        marks = (
            {key: value for key, tensor in side.items() if (value := mark(tensor)) is not None}
            for side in (self._a, self._b)
        )
        self.take(name_pairs.pair_equal(*marks))

    def by_name(self, any_key: bool) -> None:
        """Pairs by name. Unless `any_key`, two different keys that the user chose never pair."""
        pairs = name_pairs.pair_equal(
            {key: self._a_names[key] for key in self._a},
            {key: self._b_names[key] for key in self._b},
        )
        self.take(
            {
                key: other
                for key, other in pairs.items()
                if any_key or _POSITIONAL.search(f"{key}/{other}")
            }
        )

    def by_layer(self, a_names: Mapping[str, str], b_names: Mapping[str, str]) -> None:
        """Pairs layers by their last scopes, since a Keras file may lack the outer ones."""
        first, second = _layers(self._a, a_names), _layers(self._b, b_names)
        paths = ({path: path for path in side} for side in (first, second))
        for path, other in name_pairs.pair_by_ending(*paths).items():
            sides = first[path], second[other]
            # Within a layer: by name, then by number, and by shape if the file has only numbers.
            for words in (*sides,), map(_numbered, sides):
                self.take(name_pairs.pair_equal(*words))
            if any(word.isdecimal() for side in sides for word in side.values()):
                shapes = (
                    {key: left[key].shape for key in side if key in left}
                    for side, left in zip(sides, (self._a, self._b), strict=True)
                )
                self.take(name_pairs.pair_equal(*shapes))

    def slots(self) -> None:
        """Pairs the slots of paired weights, even if the weights' names differ."""
        a, b = self._all
        weights = {name_of(a[key]): name_of(b[other]) for key, other in self.pairs.items()}
        names = {}
        for key, tensor in self._a.items():
            name = tensor.label.name.removeprefix("optimizer/")
            for weight, mark, kind in (name.rpartition("/"), name.rpartition("_")):
                if _is_slot(tensor) and weight in weights:
                    names[key] = f"optimizer/{weights[weight]}{mark}{kind}"
        self.take(name_pairs.pair_equal(names, {key: self._b_names[key] for key in self._b}))
        # Where names repeat, as with two optimizers, the same name in the same place will do.
        self.take({k: k for k in self._a if self._a_names[k] == self._b_names.get(k)})


def _attributes(reader: Reader) -> dict[str, str]:
    """The attributes that lead to each weight. Stock TensorFlow may keep no better name."""
    paths = {}
    for key, tensor in reader.tensors.items():
        parts = _path(tensor).removesuffix(VALUE_SUFFIX).split("/")
        paths[key] = "/".join(part.lstrip("_") for part in parts if part != "vars")
    return {key: path for key, path in paths.items() if "optimizer" not in path.split("/")}


def _layers(tensors: Tensors, names: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """The last word of each weight's name, by its layer and then by its key."""
    found: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for key in tensors.keys() & names.keys():
        layer, _, word = names[key].rpartition("/")
        if not names[key].startswith("optimizer/"):
            found[layer][key] = word
    return found


def _numbered(words: Mapping[str, str]) -> Mapping[str, str]:
    """Replaces the names of a built-in layer's weights by the numbers that Keras saves."""
    for order in keras_names.WEIGHT_ORDERS:
        if sorted(order) == sorted(words.values()):
            return {key: str(order.index(word)) for key, word in words.items()}
    return words


def _optimizer_places(reader: Reader) -> dict[str, tuple[int, int]]:
    """Each variable's place in its optimizer's list, and the length of that list."""
    lists = reader.optimizer_variables()
    return {key: (place, len(keys)) for keys in lists for place, key in keys.items()}
