"""The refusal of AITER options that would change the result and that Foveal does not have."""

ONE_TOKEN = "decode one token of each request at a time"
ONE_KV_HEAD = "pass 1"
DENSE = "pass the chosen keys as a page list with pages of one token"
ONE_RANK = "decode each rank's keys as a batch of their own, and combine them with merge_states"


def unsupported(name: str, value: object, remedy: str) -> NotImplementedError:
    return NotImplementedError(f"{name} is {value!r}, which Foveal does not support; {remedy}")
