"""Foveal as SGLang's `--attention-backend foveal`. SGLang calls `register` through an entry point.

That happens in every SGLang process, so the back end itself is imported only when asked for.
"""

from typing import Any

from foveal.integrations._engines import is_tested

NAME = "foveal"


def register() -> None:
    """Add Foveal's name to SGLang's lists of back ends."""
    if not is_tested("sglang", "1.0"):
        return
    from sglang.srt.arg_groups import choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    choices.add_attention_backend_choices([NAME])
    choices.add_chunked_prefix_cache_attention_backend(NAME)
    register_attention_backend(NAME)(_backend)


def _backend(runner: Any) -> Any:
    from foveal.integrations.sglang._backend import GqaBackend, MlaBackend

    return (MlaBackend if runner.use_mla_backend else GqaBackend)(runner)
