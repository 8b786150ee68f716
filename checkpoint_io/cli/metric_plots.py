"""Draws a run's metric against its steps."""

from __future__ import annotations

from checkpoint_io.cli.arguments import UsageError
from checkpoint_io.errors import explained
from checkpoint_io.manager.listing import Run
from sharding_policies.errors import printable


def draw(run: Run, path: str) -> None:
    """A line for the metric that the run ranks by, or else for each, with the best point marked."""
    records = [listed.record for listed in run.checkpoints]
    names = sorted({name for record in records for name in record.metrics})
    if not names:
        raise UsageError("No checkpoint of this run has a metric, so there is nothing to plot.")
    try:
        import matplotlib.figure
    except ImportError:
        raise UsageError('--plot needs matplotlib, which the extra "plot" installs.') from None
    metric = run.ranking.metric
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = matplotlib.figure.Figure(figsize=(8, 4), layout="constrained")
        axes = figure.subplots()
        for name in [metric] if metric else names:
            points = [(r.step or 0, r.metrics[name]) for r in records if name in r.metrics]
            axes.plot(*zip(*sorted(points), strict=True), "o-", label=f" {printable(name)}")
        for best in (listed.record for listed in run.checkpoints if listed.rank == 0):
            label = f"best: {printable(best.name)}"
            axes.plot(best.step or 0, best.metrics[metric], "*", markersize=15, label=label)
        for ruined in [record for record in records if not record.finite][:1]:
            axes.axvline(ruined.step or 0, color="red", linestyle=":", label="blown up")
        axes.set_xlabel("step")
        axes.legend(frameon=False)
        try:
            with explained("write", path):
                figure.savefig(path)
        except ValueError as error:
            raise UsageError(printable(error)) from None
