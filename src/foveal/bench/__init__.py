"""The benchmarks behind `foveal bench`. Only their JSON files are public API.

Each op family has a module that describes its cases, inputs, check and peers as a `Family`.
`measure` runs a family, `result` saves and loads what it found, and `report` shows that.
"""

from foveal.bench import layers, mla, paged, prefill, sparse

FAMILIES = {module.FAMILY.name: module.FAMILY for module in (mla, paged, prefill, sparse, layers)}
