"""The families that have a benchmark, by the name of their command."""

from foveal.bench import layers, mla, paged, prefill, sparse

FAMILIES = {module.FAMILY.name: module.FAMILY for module in (mla, paged, prefill, sparse, layers)}
