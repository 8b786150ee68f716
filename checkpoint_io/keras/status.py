"""The status that a restore returns, with the assertions of TensorFlow's."""

from __future__ import annotations

from checkpoint_io.formats.keras_graph import KERAS_STATE, full_name, key_of
from checkpoint_io.keras.graph.completeness import report_of, unpaired_in
from checkpoint_io.keras.graph.loader import Loader
from checkpoint_io.pairing.report import RestoreReport
from sharding_policies.errors import listing


class LoadStatus:
    """Like TensorFlow's, its assertions cover the object graph. `report` covers everything."""

    def __init__(self, loader: Loader | None) -> None:
        self._found = loader

    @property
    def _loader(self) -> Loader:
        if self._found is None:
            raise AssertionError("The path was None, so nothing was restored.")
        return self._found

    @property
    def report(self) -> RestoreReport:
        """What has been loaded, renamed, cast and resized so far, and what is missing or unused."""
        return report_of(self._loader)

    def expect_partial(self) -> LoadStatus:
        """Changes nothing, since unused values give no warning here."""
        return self

    def assert_nontrivial_match(self) -> LoadStatus:
        """Raises an `AssertionError` unless something has been restored."""
        if not self._loader.matcher.report().loaded:
            raise AssertionError("Nothing in the checkpoint has matched a variable.")
        return self

    def assert_existing_objects_matched(self) -> LoadStatus:
        """Raises an `AssertionError` unless every variable has found a value."""
        unpaired = (info for _, info in unpaired_in(self._loader))
        if names := [info.name for info in unpaired if KERAS_STATE not in info.key]:
            raise AssertionError(
                f"The checkpoint has no values for {listing(list(map(repr, names)))}."
            )
        return self

    def assert_consumed(self) -> LoadStatus:
        """Raises an `AssertionError` unless, besides, every value has found a variable."""
        self.assert_existing_objects_matched()
        graph, paired = self._loader.graph, self._loader.objects
        left = [n for n, node in enumerate(graph.nodes) if node.attributes and n not in paired]
        if names := [full_name(graph, number) or key_of(graph, number) for number in left]:
            raise AssertionError(f"Nothing has taken the saved {listing(list(map(repr, names)))}.")
        return self
