"""What a call does, in a form for people to read."""

from dataclasses import dataclass
from typing import NamedTuple


class Segment(NamedTuple):
    """One CTA attends with some rows of a request to some of its keys."""

    cta: int
    request: int
    kv_head: int
    rows: range  # (token, head) pairs of the request and the KV head, the head changing fastest
    keys: range  # positions within the request
    slot: int | None  # in scratch, of a partial result that a second kernel merges


def _cells(segment: Segment) -> tuple[str, ...]:
    spans = (f"{span.start}:{span.stop}" for span in (segment.rows, segment.keys))
    result = "out" if segment.slot is None else f"slot {segment.slot}"
    return *map(str, segment[:3]), *spans, result


@dataclass(frozen=True)
class Plan:
    """What `foveal.plan` returns. It prints as a table.

    `reason`, `tiles` and `segments` are diagnostic: their form may change between releases.

    Attributes:
        op: The public function that serves the call, without "foveal.".
        backend: The back end that serves the call.
        reason: Why it is that one.
        tiles: The kernel's sizes, in words.
        scratch_bytes: What the call takes from PyTorch's allocator while it runs.
        segments: Which CTA takes which keys of which request. Only kernels that split keys have
            them, and they hold for the lengths at the time of planning.
    """

    op: str
    backend: str
    reason: str
    tiles: str = ""
    scratch_bytes: int = 0
    segments: tuple[Segment, ...] = ()

    def __str__(self) -> str:
        table = list(map(_cells, self.segments))
        if table:
            table.insert(0, ("cta", "request", "kv head", "rows", "keys", "result"))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(map(str.rjust, row, widths)) for row in table)
        return "\n".join((f"foveal.{self.op}: {description(self)}", *lines))

    __repr__ = __str__


def description(plan: Plan) -> str:
    """All but the op and the segments, in one line."""
    scratch = f"{plan.scratch_bytes:,} bytes of scratch" if plan.scratch_bytes else ""
    return "; ".join(filter(None, (f"{plan.backend} ({plan.reason})", plan.tiles, scratch)))
