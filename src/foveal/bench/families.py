"""The families that have a benchmark, by the name of their command."""

from foveal.bench import mla, paged, prefill

FAMILIES = {family.name: family for family in (mla.FAMILY, paged.FAMILY, prefill.FAMILY)}
