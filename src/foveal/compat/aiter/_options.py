"""The drop-in's errors: options that Foveal does not have, and AITER's names for arguments."""

import re

ONE_TOKEN = "decode one token of each request at a time"
ONE_KV_HEAD = "pass 1"
DENSE = "pass the chosen keys as a page list with pages of one token"
ONE_RANK = "decode each rank's keys as a batch of their own, and combine them with merge_states"


def unsupported(name: str, value: object, remedy: str) -> NotImplementedError:
    return NotImplementedError(f"{name} is {value!r}, which Foveal does not support; {remedy}")


def in_callers_words(error: Exception, names: dict[str, str]) -> Exception:
    """The same error, with Foveal's argument names replaced by AITER's."""
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return type(error)(
        re.sub(rf"(?<![\w.])({pattern})\b", lambda found: names[found[0]], str(error))
    )
