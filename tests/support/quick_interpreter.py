"""Work that Triton's interpreter repeats or throws away, which is half of its time."""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter


def _patch_once_a_launch():
    """It scans and patches all of `triton.language` again at each call of a jit function."""
    launch, patch, scopes = interpreter.GridExecutor.__call__, interpreter._patch_lang, {}

    @functools.cache
    def languages(function):
        return tuple(x for x in function.__globals__.values() if x is tl or x is tl.core)

    def patch_once(function):
        if (seen := languages(function)) not in scopes:
            scopes[seen] = patch(function)
        return scopes[seen]

    def launch_anew(*args, **keywords):
        scopes.clear()
        return launch(*args, **keywords)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_anew, patch_once


def speed_up():
    _patch_once_a_launch()
    # It builds a table of all dtypes for each one that it looks up.
    look_up = interpreter._get_np_dtype
    cached = functools.cache(look_up)
    interpreter._get_np_dtype = lambda x: look_up(x) if x.scalar.is_ptr() else cached(x.scalar)
    # It checks integers for overflow, and drops the result unless `debug` is set, which it is not.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
