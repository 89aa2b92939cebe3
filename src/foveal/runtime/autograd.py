"""The ops' place in autograd's graph. A gradient that an op lacks raises in the backward pass."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from foveal.runtime.library import LIBRARY, Arguments, Schema, Tensors, as_tuple, map_in_turn

# From a call and its results' gradients, which may be None, to its inputs' by their names.
Gradient = Callable[[Arguments, Tensors], Mapping[str, Any]]

# Caches and integer codes that hold values which needed a gradient. Autograd cannot follow them
# there, or would keep every step's graph alive for as long as the cache.
cut_off: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
with torch.inference_mode(False):
    _STAND_IN = torch.zeros((), device="cpu", requires_grad=True)  # for those values
_set_creation_meta = torch._C._autograd._set_creation_meta
_DEFAULT_VIEW = torch._C._autograd.CreationMeta.DEFAULT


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

    def below(keyset: Any, args: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return func.redispatch(keyset & torch._C._after_autograd_keyset, *args)

    count = len(schema.inputs)

    def forward(ctx: Any, keyset: Any, *args: Any) -> Any:
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):  # for the outer levels
            found = below(keyset, args)
        ctx.set_materialize_grads(False)
        ctx.layouts, ctx.rest = [x if x is None else (x.shape, x.dtype) for x in args[:count]], ()
        if gradient is not None:
            ctx.rest = args[count:]
            ctx.save_for_backward(*args[:count], *as_tuple(found))
        return found

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        found: list[Any] = [None] * len(ctx.needs_input_grad)
        if not (arrived := [grad for grad in grads if grad is not None]):
            return tuple(found)
        known: Mapping[str, Any] = {}
        if gradient is not None:
            saved = ctx.saved_tensors
            known = gradient(schema.bind((*saved[:count], *ctx.rest), saved[count:]), grads)
        for nth, at in enumerate(schema.inputs, 1):
            if ctx.needs_input_grad[nth]:
                found[nth] = known.get(schema.names[at])
                if found[nth] is None:
                    message = _message(name, schema.names[at])
                    found[nth] = _no_gradient(arrived[0], *ctx.layouts[nth - 1], message)
        return tuple(found)

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(f"foveal.{name} has no forward-mode derivative")

    functions: list[Any] = [forward, backward, jvp]
    methods = {x.__name__: staticmethod(x) for x in functions}
    node: Any = type(func._opname, (_SingleLevelFunction,), methods)

    def kernel(keyset: Any, *args: Any) -> Any:
        if not (needs_gradient(args[:count]) or forward_ad._current_level >= 0):
            return below(keyset, args)
        with enable_single_level_autograd_function():
            return node.apply(keyset, *args)

    LIBRARY.impl(func._opname, kernel, "Autograd", with_keyset=True)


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
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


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
        whole = result if result._base is None else result._base
        if whole is not result:  # autograd would refuse to follow a view from `split` or `no_grad`
            _set_creation_meta(result, _DEFAULT_VIEW)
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
