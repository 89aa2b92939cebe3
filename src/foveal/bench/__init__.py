"""The benchmarks behind `foveal bench`. Only their JSON files are public API.

Each op family has a module that describes its cases, inputs, check and peers as a `Family`.
`measure` runs a family, `result` saves and loads what it found, and `report` shows that.
"""

from foveal.bench import layers, mla, paged, prefill, prefixes, sparse, v4

FAMILIES = {x.FAMILY.name: x.FAMILY for x in (mla, paged, prefixes, prefill, sparse, v4, layers)}
