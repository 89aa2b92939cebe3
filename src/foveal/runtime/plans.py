"""What a call does, in a form for people to read."""

from dataclasses import dataclass
from typing import NamedTuple

HOME = -1  # the `slot` of a result that waits for those over its request's shared prefix


class Segment(NamedTuple):
    """One CTA attends with some rows of a request to some of its keys."""

    cta: int
    request: int
    kv_head: int
    rows: range  # (token, head) pairs of the request and the KV head, the head changing fastest
    keys: range  # positions within the request
    slot: int | None  # in scratch, of a partial result that a second kernel merges


class Group(NamedTuple):
    """Requests that read some of their keys together."""

    requests: tuple[int, ...]
    keys: range  # positions within each of them
    saved_bytes: int  # of the cache, against a read for each request


def _cells(segment: Segment) -> tuple[str, ...]:
    spans = (f"{span.start}:{span.stop}" for span in (segment.rows, segment.keys))
    result = {None: "out", HOME: "home"}.get(segment.slot, f"slot {segment.slot}")
    return *map(str, segment[:3]), *spans, result


@dataclass(frozen=True)
class Plan:
    """What `foveal.plan` returns. It prints as a table.

    `reason`, `tiles`, `segments` and `groups` are diagnostic: a release may change their form.

    Attributes:
        op: The public function that serves the call, without "foveal.".
        backend: The back end that serves the call.
        reason: Why it is that one.
        tiles: The kernel's sizes, in words.
        scratch_bytes: What the call takes from PyTorch's allocator while it runs.
        segments: Which CTA takes which keys of which request. Only kernels that split keys have
            them, and they hold for the lengths at the time of planning.
        groups: For a batch from `share_prefixes`, the requests that read keys together. Those keys
            are in no segment.
        saved_bytes: What the groups spare memory, together.
    """

    op: str
    backend: str
    reason: str
    tiles: str = ""
    scratch_bytes: int = 0
    segments: tuple[Segment, ...] = ()
    groups: tuple[Group, ...] = ()

    @property
    def saved_bytes(self) -> int:
        return sum(group.saved_bytes for group in self.groups)

    def __str__(self) -> str:
        table = list(map(_cells, self.segments))
        if table:
            table.insert(0, ("cta", "request", "kv head", "rows", "keys", "result"))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(map(str.rjust, row, widths)) for row in table)
        groups = (
            f"keys {keys.start}:{keys.stop} are shared by requests {', '.join(map(str, requests))}"
            for requests, keys, _ in self.groups
        )
        return "\n".join((f"foveal.{self.op}: {description(self)}", *groups, *lines))

    __repr__ = __str__


def description(plan: Plan) -> str:
    """All but the op, the groups and the segments, in one line."""
    scratch = f"{plan.scratch_bytes:,} bytes of scratch" if plan.scratch_bytes else ""
    saved = f"sharing saves {plan.saved_bytes:,} bytes of reads" if plan.groups else ""
    return "; ".join(filter(None, (f"{plan.backend} ({plan.reason})", plan.tiles, scratch, saved)))
