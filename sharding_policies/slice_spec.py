"""TensorFlow's text form of a slice, as `SaveSliceInfo.spec` gives it: "8 4 0,2:-"."""

from __future__ import annotations

from collections.abc import Sequence

from sharding_policies.geometry import Box


def parse_spec(spec: str) -> tuple[tuple[int, ...], Box]:
    """Returns the full shape and the box. A dash stands for a whole axis."""
    try:
        *dims, spans = spec.split()
        shape = tuple(map(int, dims))
        pairs = [
            (0, length) if span == "-" else tuple(map(int, span.split(",")))
            for span, length in zip(spans.split(":"), shape, strict=True)
        ]
        return shape, Box([low for low, _ in pairs], [length for _, length in pairs])
    except ValueError:
        raise ValueError(f"{spec!r} is not a slice spec such as '8 4 0,2:0,4'") from None


def dashed_axes(spec: str) -> frozenset[int]:
    """The axes that a spec writes as a dash, which stock TensorFlow treats unlike a full span."""
    spans = spec.rpartition(" ")[2].split(":")
    return frozenset(axis for axis, span in enumerate(spans) if span == "-")


def format_spec(shape: Sequence[int], box: Box, dashed: frozenset[int] = frozenset()) -> str:
    """The spec of a box, which is empty for the whole tensor."""
    if box.shape == tuple(shape):
        return ""
    pairs = enumerate(zip(box.start, box.shape, strict=True))
    spans = ("-" if axis in dashed else f"{low},{length}" for axis, (low, length) in pairs)
    return f"{' '.join(map(str, shape))} {':'.join(spans)}"
