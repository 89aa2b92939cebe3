"""The format "fp8_indexer". Its unit is a page, not a row, so it has ops of its own."""

from foveal.cache.indexer_keys import operands, portable, reference
from foveal.runtime.op import Family, Op

QUANTIZE_KEYS = Op(
    "quantize_indexer_keys",
    "Tensor x, Tensor(a!) data, Tensor? scale",
    [],
    Family(operands.check_quantize, reference.quantize, portable.quantize),
    ["str scale_rule"],
    results=("data",),
    public_name="quantize",
    labels={"data": "out.data"},
)
DEQUANTIZE_KEYS = Op(
    "dequantize_indexer_keys",
    "Tensor(a!) out, Tensor data, Tensor? scale",
    [],
    Family(operands.check_dequantize, reference.dequantize, portable.dequantize),
    results=("out",),
    public_name="dequantize",
    labels={"data": "x.data"},
)
APPEND = Op(
    "append_indexer_keys",
    "Tensor(a!) kv, Tensor? scale, Tensor new, Tensor slots, Tensor? cos, Tensor? sin,"
    " Tensor? positions",
    [],
    Family(operands.check_append, reference.append, portable.append, operands.check_contents),
    ["str scale_rule", "bool interleaved"],
    public_name="append_kv",
)
