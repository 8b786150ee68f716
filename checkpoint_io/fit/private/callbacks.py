"""The insides of the built-in callbacks of both Kerases, and of the models that they work on."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras.src.utils import file_utils

from checkpoint_io.keras.private.layers import inherits_from
from checkpoint_io.keras.private.patching import patched

_SAVE_COUNTERS = ("_batches_seen_since_last_saving", "_last_batch_seen")
# The numbers that each carries from step to step. No version has them all.
FIELDS = {
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_epoch"),
    "ReduceLROnPlateau": ("wait", "cooldown_counter", "best"),
    "ModelCheckpoint": ("best", "epochs_since_last_save", *_SAVE_COUNTERS),
    "OrbaxCheckpoint": ("best", "_total_batches_seen", *_SAVE_COUNTERS),
    "SwapEMAWeights": ("_ema_weights_in_model",),
    "TensorBoard": ("_global_train_batch", "_global_test_batch"),
    "CSVLogger": (),
}
_OWN_WEIGHTS = (
    "_trainable_variables",
    "_non_trainable_variables",
    "_trainable_weights",
    "_non_trainable_weights",
)


class BothKerases(keras.callbacks.Callback):  # type: ignore[misc]
    """A Keras 3 callback with what tf_keras asks of one besides."""

    _supports_tf_logs = True
    _chief_worker_only = False

    def _implements_train_batch_hooks(self) -> bool:
        # Parameter servers run steps out of step with the callbacks, so they save by epoch.
        tf = sys.modules["tensorflow"]
        return not tf.distribute.get_strategy()._should_use_with_coordinator

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False


def written_by(logger: Any) -> bytes | None:
    """What a `CSVLogger`'s file holds, if it exists."""
    if not file_utils.exists(logger.filename):
        return None
    with file_utils.File(logger.filename, "rb") as file:
        return bytes(file.read())


def weights_in_order(model: Any) -> list[Any]:
    """The weights, in an order that freezing does not change, as it does tf_keras's own."""
    made = (
        weight
        for layer in model._flatten_layers()
        for name in _OWN_WEIGHTS
        for weight in vars(layer).get(name, ())
    )
    places = {id(weight): place for place, weight in enumerate(made)}
    return sorted(model.weights, key=lambda weight: places.get(id(weight), len(places)))


def optimizer_variables(model: Any) -> list[Any]:
    """The optimizer's variables, if it keeps averages. A callback may swap those."""
    return list(model.optimizer.variables) if _averages(model.optimizer) else []


def _averages(optimizer: Any) -> bool:
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return any(getattr(each, "use_ema", False) for each in getattr(inner, "optimizers", [inner]))


def _restoring(callbacks: Sequence[Any]) -> list[Any]:
    return [c for c in callbacks if inherits_from(c, "EarlyStopping") and c.restore_best_weights]


def may_replace_weights(model: Any, callbacks: Sequence[Any]) -> bool:
    """Whether Keras itself may put other weights into the model as `fit` ends."""
    return _averages(model.optimizer) or bool(_restoring(callbacks))


def restores_weights_at_epoch_end(callbacks: Sequence[Any]) -> bool:
    """tf_keras's `EarlyStopping` does so as it stops, where Keras 3's waits for the end."""
    return any(not isinstance(c, keras.callbacks.Callback) for c in _restoring(callbacks))


class LateFinalizing:
    """Has `SwapEMAWeights` discard the training weights only after the last epoch is saved."""

    def __init__(self, callbacks: Sequence[Any], stack: contextlib.ExitStack) -> None:
        self._due: list[Callable[[], None]] = []
        self._swappers = [c for c in callbacks if inherits_from(c, "SwapEMAWeights")]
        for swapper in self._swappers:
            later = functools.partial(self._due.append, swapper._finalize_ema_values)
            stack.enter_context(patched(swapper, "_finalize_ema_values", later))

    def catch_up(self) -> None:
        """Does what has been put off."""
        while self._due:
            self._due.pop()()

    def finalize_swapped(self) -> None:
        """Does it for a run that was killed just after that save."""
        for swapper in self._swappers:
            if swapper._ema_weights_in_model:
                swapper._finalize_ema_values()
        self.catch_up()
