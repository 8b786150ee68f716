"""Turns a tree into this process's part of a save."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from checkpoint_io.api import frameworks
from checkpoint_io.bundle.entries import NO_LABEL, Label
from checkpoint_io.cluster.team import Team
from checkpoint_io.manager.manager import Teams
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.save.job import SaveJob
from checkpoint_io.storage import Location, PathLike, locate
from checkpoint_io.trees import random_keys
from sharding_policies import ShardingPolicy
from sharding_policies.validation import lay_out


def in_cluster() -> bool:
    """Whether this process has joined others through `jax.distributed`."""
    return bool((jax := sys.modules.get("jax")) and jax.distributed.is_initialized())


def teams_of(leaves: Iterable[Any], timeout: float) -> Teams:
    """All of JAX's processes if any leaf spans several, and else this process alone."""
    if in_cluster():
        from checkpoint_io.jax import cluster

        if cluster.are_shared(leaves):
            return functools.partial(cluster.new_team, timeout)
    return Team.alone


@dataclasses.dataclass(frozen=True)
class TreeSaver:
    """How trees are saved."""

    policy: ShardingPolicy
    settings: Settings
    timeout: float
    in_background: bool
    incremental: bool = False
    base: Location | None = None

    def job(
        self, prefix: PathLike, leaves: Mapping[str, Any], labels: Mapping[str, Label] | None = None
    ) -> SaveJob:
        """Takes the present values of a tree's leaves, and plans their files.

        `labels` give the policy other names than the keys.
        """
        team, compatible = teams_of(leaves.values(), self.timeout)(), self.policy.stock_compatible
        with team.telling():
            location, fingerprint = locate(prefix, self.settings.storage_options), ""
            if team.size == 1:
                sources = frameworks.sources(leaves, compatible, self.in_background)
            else:
                from checkpoint_io.jax import cluster

                shared = {key: v for key, v in leaves.items() if cluster.spans_processes(v)}
                own = {key: value for key, value in leaves.items() if key not in shared}
                rest = frameworks.sources(own, compatible, self.in_background and team.leads)
                sources, fingerprint = cluster.take_share(
                    team, shared, rest, compatible, self.in_background
                )
            if labels:
                for source in sources:
                    source.info = labels.get(source.info.key, NO_LABEL).on(source.info)
            return SaveJob(
                location,
                lay_out(self.policy, [source.info for source in sources]),
                sources,
                self.settings,
                team,
                fingerprint,
                metadata=random_keys.metadata(leaves),
                incremental=self.incremental,
                base=self.base,
                in_background=self.in_background,
            )
