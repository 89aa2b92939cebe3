"""Helpers of the tests: problems, oracles, tables of variants, and what this machine can run."""

import pkgutil

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{x.name}" for x in pkgutil.iter_modules(__path__)))
