"""Draws which tensors fill which shard."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

from checkpoint_io.cli.arguments import UsageError
from checkpoint_io.cli.output import short
from checkpoint_io.errors import explained
from sharding_policies.errors import printable
from sharding_policies.sizes import format_size
from sharding_policies.tensors import piece_bytes
from sharding_policies.validation import Layout

Span = tuple[int, int, int, str]  # Shard, offset, size, and the key or the name.

_COLOURS = ("#8fb8de", "#f5b97a", "#96d19a", "#e89a9a", "#c3aede", "#e3d276", "#8fd3d6", "#d9b3a0")
_OTHER = "#cfcfcf"
_WIDTH_INCHES, _CHARACTERS_ACROSS, _MOST_LABELLED_ROWS = 11, 165, 48


def sizes_of(layout: Layout) -> list[Span]:
    """The spans of a layout that is not written yet, in its own order."""
    spans = []
    for number, cuts in enumerate(layout.shards):
        offset = 0
        for tensor, box in cuts:
            size = piece_bytes(layout.tensors[tensor], box)
            spans.append((number, offset, size, layout.tensors[tensor].key))
            offset += size
    return spans


def _families(spans: Sequence[Span]) -> dict[str, str]:
    """Groups keys that differ only in numbers, and then by ever shorter paths until few remain."""
    parts = {key: re.split(r"(?=[/.])", re.sub(r"\d+", "*", short(key))) for *_, key in spans}
    total = sum(size for _, _, size, _ in spans)
    for depth in range(min(max(map(len, parts.values()), default=1), 12), 0, -1):
        family = {key: "".join(names[:depth]) for key, names in parts.items()}
        sizes: collections.Counter[str] = collections.Counter()
        for _, _, size, key in spans:
            sizes[family[key]] += size
        if sum(size for _, size in sizes.most_common(len(_COLOURS))) >= 0.95 * total:
            break
    return family


def draw(
    spans: Sequence[Span], names: Mapping[str, str], name: str, policy: str, path: str
) -> None:
    """One bar for each shard. Colours stand for families of tensors; large pieces are named."""
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError(
            '--plot needs matplotlib. In the source folder, run: pip install ".[plot]"'
        ) from None
    with rc_context({"text.parse_math": False, "font.size": 9}):
        rows = max((shard for shard, *_ in spans), default=0) + 1
        figure = Figure(figsize=(_WIDTH_INCHES, min(1.9 + 0.3 * rows, 16)), layout="constrained")
        axes = figure.subplots()
        _draw_bars(figure, axes, [(*span[:3], names[span[3]]) for span in spans], rows)
        total = format_size(sum(size for _, _, size, _ in spans))
        tensors = len({key for *_, key in spans})
        axes.set_title(
            printable(f"{name}: {tensors:,} tensors, {total}. {policy[:80]}"), loc="left"
        )
        try:
            with explained("write", path):
                figure.savefig(path, dpi=110)
        except ValueError as error:
            raise UsageError(printable(error)) from None


def _draw_bars(figure: Any, axes: Any, spans: Sequence[Span], rows: int) -> None:
    from matplotlib.collections import PolyCollection
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    family = _families(spans)
    sizes: collections.Counter[str] = collections.Counter()
    for _, _, size, key in spans:
        sizes[family[key]] += size
    colours = {
        name: colour for (name, _), colour in zip(sizes.most_common(), _COLOURS, strict=False)
    }
    widest = max((offset + size for _, offset, size, _ in spans), default=0) or 1
    unit = format_size(widest).split()[1]
    scale = 1024 ** "BKMGTP".index(unit[0])
    corners, fills, edges = [], [], []
    for shard, offset, size, key in spans:
        left, right, top, bottom = (
            offset / scale,
            (offset + size) / scale,
            shard - 0.42,
            shard + 0.42,
        )
        corners.append([(left, top), (right, top), (right, bottom), (left, bottom)])
        fills.append(colours.get(family[key], _OTHER))
        edges.append(0.5 * (size > widest / 400 and rows <= 200))
        room, label = int(_CHARACTERS_ACROSS * size / widest) - 1, short(key)
        if room >= min(len(label), 12) and rows <= _MOST_LABELLED_ROWS:
            text = label if len(label) <= room else "\N{HORIZONTAL ELLIPSIS}" + label[1 - room :]
            axes.text((left + right) / 2, shard, text, ha="center", va="center", fontsize=7)
    axes.add_collection(
        PolyCollection(corners, facecolors=fills, edgecolors="white", linewidths=edges)
    )
    axes.set(xlim=(0, widest / scale), ylim=(rows - 0.5, -0.5), xlabel=unit, ylabel="shard")
    axes.yaxis.set_major_locator(MaxNLocator(min(rows, 24) + 1, integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    keys = [
        Patch(color=colour, label=f" {name[-44:]} ({format_size(sizes[name])})")
        for name, colour in colours.items()
    ]
    if rest := sum(size for name, size in sizes.items() if name not in colours):
        keys.append(Patch(color=_OTHER, label=f" others ({format_size(rest)})"))
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
