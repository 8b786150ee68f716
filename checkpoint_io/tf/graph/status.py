"""The status that a restore returns."""

from __future__ import annotations

from typing import Any

from checkpoint_io.keras.graph.completeness import report_of
from checkpoint_io.pairing.report import RestoreReport
from checkpoint_io.tf.graph.object_graph import objects_of
from checkpoint_io.tf.private import internals
from checkpoint_io.tf.private.checkpoints import are_all_restored, coordinator_of, view_of


class LoadStatus(internals.CheckpointLoadStatus):  # type: ignore[misc]
    """TensorFlow's status object, with a report."""

    @property
    def report(self) -> RestoreReport:
        """What has been loaded, renamed, cast and resized so far, and what is missing or unused."""
        return report_of(coordinator_of(self).loader)

    def assert_existing_objects_matched(self) -> Any:
        """TensorFlow's own check takes as long as the restore, so it only words a failure."""
        if are_all_restored(self, objects_of(view_of(self))):
            return self
        return super().assert_existing_objects_matched()
