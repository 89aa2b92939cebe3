"""`append_kv` for a cache of keys and a cache of values."""

from collections.abc import Sequence

from foveal.cache.append.pair import operands, portable, reference
from foveal.cache.append.pair.operands import Operands, unpack
from foveal.runtime.launch import Program
from foveal.runtime.library import Tensors
from foveal.runtime.op import Family, Op
from foveal.runtime.target import Target


def _check_contents(tensors: Tensors, interleaved: bool) -> None:
    reference.locate(unpack(tensors, interleaved))


def _reference(tensors: Tensors, scalars: Sequence[float], interleaved: bool) -> None:
    reference.append(unpack(tensors, interleaved))


def _program(tensors: Tensors, backend: str, target: Target, interleaved: bool) -> Program:
    """The same for both kernel back ends."""
    return portable.program(unpack(tensors, interleaved), Operands._fields.index)


APPEND_PAIR = Op(
    "append_pair",
    operands.SCHEMA,
    [],
    Family(operands.check, _reference, _program, _check_contents),
    ["bool interleaved"],
    public_name="append_kv",
    labels=operands.LABELS,
)
