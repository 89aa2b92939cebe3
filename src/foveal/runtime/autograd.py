"""The ops' place in autograd's graph. A gradient that an op lacks raises in the backward pass."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from foveal.runtime import private
from foveal.runtime.record import LIBRARY, Call, Schema, as_tuple, map_in_turn

# From a call, its back end and its results' gradients, which may be None, to its inputs' by name.
Gradient = Callable[[Call, str | None, Sequence[Any]], Mapping[str, Any]]

# Caches and integer codes that hold values which needed a gradient. Autograd cannot follow them
# there, or would keep every step's graph alive for as long as the cache.
cut_off: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
with torch.inference_mode(False):
    _STAND_IN = torch.zeros((), device="cpu", requires_grad=True)  # for those values


def _refuse(grad: torch.Tensor, size: list[int], dtype: torch.dtype, message: str) -> torch.Tensor:
    raise RuntimeError(message)


# As an op, it raises when a backward pass runs, and not when torch.compile traces one.
LIBRARY.define("no_gradient(Tensor grad, SymInt[] size, ScalarType dtype, str message) -> Tensor")
LIBRARY.impl("no_gradient", _refuse, "CompositeExplicitAutograd")
_no_gradient = torch.ops.foveal.no_gradient.default
torch.library.register_fake(
    _no_gradient, lambda grad, size, dtype, _: grad.new_empty(size, dtype=dtype), lib=LIBRARY
)
torch.library.register_vmap(_no_gradient, partial(map_in_turn, _no_gradient), lib=LIBRARY)


def _message(op: str, argument: str) -> str:
    return (
        f"a backward pass has reached foveal.{op}, which has no gradient for {argument}; detach its"
        " arguments, or call it under torch.no_grad()"
    )


def register_autograd(func: Any, schema: Schema, name: str, gradient: Gradient | None) -> None:
    """For the form that returns its results.

    Unlike torch.library's own node, this one belongs to one level of torch.func's transforms.
    """

    inputs = {schema.returning_position(at): schema.names[at] for at in schema.inputs}

    def forward(ctx: Any, keyset: Any, *args: Any) -> Any:
        with private.all_gradients_enabled():  # for the outer levels
            found = private.redispatch_below_autograd(func, keyset, args)
        ctx.set_materialize_grads(False)
        ctx.layouts = {
            at: (args[at].shape, args[at].dtype) for at in inputs if args[at] is not None
        }
        if gradient is not None:
            ctx.others = [None if at in inputs else x for at, x in enumerate(args)]
            ctx.save_for_backward(*(args[at] for at in inputs), *as_tuple(found))
        return found

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        _, *is_needed = ctx.needs_input_grad
        found: list[Any] = [None] * len(is_needed)
        if not (arrived := [grad for grad in grads if grad is not None]):
            return None, *found
        known: Mapping[str, Any] = {}
        if gradient is not None:
            args, saved = list(ctx.others), ctx.saved_tensors
            for at, x in zip(inputs, saved, strict=False):
                args[at] = x
            known = gradient(*schema.bind(args, saved[len(inputs) :]), grads)
        for at, argument in inputs.items():
            if is_needed[at]:
                found[at] = known.get(argument)
                if found[at] is None:
                    found[at] = _no_gradient(arrived[0], *ctx.layouts[at], _message(name, argument))
        return None, *found

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(f"foveal.{name} has no forward-mode derivative")

    functions: list[Any] = [forward, backward, jvp]
    methods = {x.__name__: staticmethod(x) for x in functions}
    opname = private.schema_of(func).name.partition("::")[2]
    node: Any = type(opname, (private.SingleLevelFunction,), methods)

    def kernel(keyset: Any, *args: Any) -> Any:
        if not (needs_gradient(args) or private.has_forward_ad()):
            return private.redispatch_below_autograd(func, keyset, args)
        with private.enable_single_level_autograd_function():
            return node.apply(keyset, *args)

    LIBRARY.impl(opname, kernel, "Autograd", with_keyset=True)


def needs_gradient(tensors: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors)


class _Tie(torch.autograd.Function):
    """A copy of x, whose gradient for `source` raises."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, source: torch.Tensor, message: str) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.size, ctx.dtype, ctx.message = inputs[1].shape, inputs[1].dtype, inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return grad, _no_gradient(grad, ctx.size, ctx.dtype, ctx.message), None


class _Mark(torch.autograd.Function):
    """x itself, as if it had been written from the sources. Its backward pass raises."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, message: str, *sources: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(x)
        ctx.refusal = message
        return x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> None:
        raise RuntimeError(ctx.refusal)


def _is_eager() -> bool:
    return not (torch.compiler.is_compiling() or private.is_transforming())


def is_cut_off(tensors: Iterable[Any]) -> bool:
    if not (_is_eager() and cut_off and torch.is_grad_enabled()):
        return False
    dense = (x for x in tensors if type(x) is torch.Tensor and x.layout == torch.strided)
    return any(x.untyped_storage() in cut_off for x in dense)


def sources_of(tensors: Iterable[Any]) -> list[torch.Tensor]:
    """Those whose gradient a call without one must not drop. Take them before it writes."""
    tensors = list(tensors)
    found = [x for x in tensors if needs_gradient([x])]
    return [*found, _STAND_IN] if is_cut_off(tensors) else found


def tie(op: str, result: torch.Tensor, sources: list[torch.Tensor]) -> None:
    """Make a backward pass through a result raise, which was computed behind autograd's back."""
    if not sources or not result.is_floating_point():
        return
    message = _message(op, "its arguments")
    if any(x is _STAND_IN for x in sources):
        message += ". If it reads a cache or codes, that goes for the call that wrote them"
    if not _is_eager():
        tied = result.detach()
        for source in sources:
            tied = _Tie.apply(tied, source, message)
        result.copy_(tied)
    elif not result.is_inference():
        if (whole := private.base_of(result)) is not result:
            private.make_ordinary_view(result)
        if hasattr(whole.grad_fn, "refusal"):  # a buffer must not keep all earlier steps' graphs
            whole.detach_()
        _Mark.apply(whole, message, *sources)


def share_cut_off(copy: torch.Tensor, source: torch.Tensor) -> None:
    if is_cut_off([source]):
        note_cut_off(copy)


def note_cut_off(stored: torch.Tensor) -> None:
    """Ops that later read this tensor `tie` their results."""
    if _is_eager() and type(stored) is torch.Tensor:
        cut_off.add(stored.untyped_storage())
