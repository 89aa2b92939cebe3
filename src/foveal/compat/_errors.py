"""The drop-ins' errors: options that Foveal does not have, and the caller's names for arguments."""

import re

import torch

ONE_RANK = "decode each rank's keys as a batch of their own, and combine them with merge_states"
_NATIVE_REMEDY = re.compile(r", or use (the kind of )?Batch\b.*")  # a drop-in's caller makes none


def unsupported(name: str, value: object, remedy: str) -> NotImplementedError:
    found = f"a tensor {list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
    return NotImplementedError(f"{name} is {found}, which Foveal does not support; {remedy}")


def in_callers_words(error: Exception, names: dict[str, str]) -> Exception:
    """The same error, with Foveal's argument names replaced by the caller's."""
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    message = _NATIVE_REMEDY.sub("", str(error))
    return type(error)(re.sub(rf"(?<![\w.])({pattern})\b", lambda found: names[found[0]], message))
