"""What the sharded ops have in common: their group, their sinks, and tensors as bytes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from foveal.formats import FLOAT_DTYPES, Quantized
from foveal.runtime import checks
from foveal.runtime.arguments import VECTOR_BYTES
from foveal.runtime.autograd import sources_of, tie
from foveal.runtime.writes import check_apart

Group = Any  # a ProcessGroup, which builds of PyTorch without `distributed` lack; None is the world
State = tuple[torch.Tensor, torch.Tensor]  # an output and its LSE
POISON = 0xFF  # a float made of these bytes is NaN
_LARGEST_SINK = 1e30


def place_in(group: Group) -> tuple[int, int]:
    """This process's rank in the group, and the number of ranks."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "there is no process group; call torch.distributed.init_process_group on every rank"
        )
    if group is not None:
        remedy = "pass None for all ranks, or a group that has this one"
        checks.check_type("group", group, dist.ProcessGroup, remedy)
    return dist.get_rank(group), dist.get_world_size(group)


def finite_sinks(sinks: torch.Tensor) -> torch.Tensor:
    """Clamp the sinks, since a merge reads an LSE of +inf as an empty row and would drop it."""
    checks.check_tensor("sinks", sinks, FLOAT_DTYPES[::-1])
    return sinks.clamp_max(min(_LARGEST_SINK, torch.finfo(sinks.dtype).max))


def with_whole_sinks(lse: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    """Undo the clamp of `finite_sinks` in the LSE, which so large a sink decides alone."""
    if sinks is None:
        return lse
    return torch.where(lse.isneginf(), lse, lse.maximum(sinks.to(lse)))


def check_out(
    out: torch.Tensor, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    if device.type == "meta":  # under warm_up, devices may differ until an op is reached
        device = getattr(out, "device", device)
    checks.check_out("out", out, shape, dtypes, device)


def data_of(**arguments: Any) -> dict[str, Any]:
    """The tensors among the arguments by name, with a `Quantized` split into data and scale."""
    found: dict[str, Any] = {}
    for name, x in arguments.items():
        is_coded = isinstance(x, Quantized)
        found |= {name: x.data, f"{name}.scale": x.scale} if is_coded else {name: x}
    return {name: x for name, x in found.items() if isinstance(x, torch.Tensor)}


def check_apart_from(out: torch.Tensor | None, inputs: dict[str, Any]) -> None:
    """Refuse an `out` that overlaps an input other than q, which is read before the write."""
    check_apart({"out": out}, {name: x for name, x in inputs.items() if name != "q"})


def without_gradient(
    name: str, compute: Callable[[], State], inputs: dict[str, Any], out: torch.Tensor | None
) -> State:
    """Run `compute`, and make a backward pass through its results raise.

    Its first result must be `out`, if that is given.
    """
    sources = sources_of(inputs.values())
    with torch.no_grad():
        found = compute()
        if sources:  # autograd cannot follow views that were made here
            found = found[0].clone() if out is None else out, found[1].clone()
    for result in found:
        tie(f"distributed.{name}", result, sources)
    return found


def aligned(size: int) -> int:
    """Round up a size in bytes, so that the next part of a packet needs no unaligned binary."""
    return size + -size % VECTOR_BYTES
