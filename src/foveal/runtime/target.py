"""What a device is, as far as dispatch and compilation care."""

import functools
from typing import Any, NamedTuple

import torch
import triton


class Target(NamedTuple):
    """A device. Tests build these by hand to compile for GPUs that are not there."""

    platform: str  # "cuda", "hip", "interpreter", or the type of a device that has no kernels
    arch: str  # such as "sm_90" or "gfx942"; empty without a GPU
    num_sms: int  # streaming multiprocessors or compute units
    shared_bytes: int  # most shared memory that one CTA can have

    @property
    def is_gpu(self) -> bool:
        return self.platform in ("cuda", "hip")

    @property
    def capability(self) -> int:
        """90 for sm_90; 0 for anything that is not an NVIDIA GPU."""
        return int(self.arch.removeprefix("sm_")) if self.platform == "cuda" else 0


# Few SMs, so that small tests split requests; no power of two, so that cuts fall anywhere.
INTERPRETER = Target("interpreter", "", 7, 0)


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type not in ("cpu", "cuda"):
        return Target(device.type, "", 0, 0)
    if triton.knobs.runtime.interpret:
        return INTERPRETER
    if device.type == "cpu":
        return Target("cpu", "", 0, 0)
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch = card.gcnArchName.partition(":")[0]
        return Target("hip", arch, card.multi_processor_count, card.shared_memory_per_block)
    arch = f"sm_{card.major}{card.minor}"
    return Target("cuda", arch, card.multi_processor_count, card.shared_memory_per_block_optin)
