"""What a family's benchmark is made of: cases, inputs, a sweep, peers and flags."""

import argparse
import importlib.metadata
import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import torch

from foveal import Quantized
from foveal.bench import accuracy
from foveal.formats import HEAD_STEP, INT4, check_head_sizes
from foveal.runtime.target import Target

LENGTHS = ("equal", "one-long", "log-uniform")
BATCHES, KEYS = (4, 32, 64, 256), (1024, 8192)  # the default shapes of a decode
_SLICE = 2**27  # values drawn at a time


class Case(Protocol):
    """One problem to time, as a NamedTuple whose fields become those of a result's row.

    Every case has `batch`, `keys` and `spaced`. A variant is a case whose `batch` and `keys` are
    still to be set.
    """

    @property
    def spaced(self) -> bool:
        """Whether an ordinary kernel runs between the calls, and is timed with them."""

    @property
    def shape(self) -> str:
        """The batch size and length, as a table shows them."""

    @property
    def queries(self) -> str:
        """The heads and tokens, as a table shows them."""

    def variant(self, is_basic: bool) -> list[str]:
        """The other fields, as the parts of a table's title."""

    def least_bytes(self) -> int:
        """The traffic if each key and query is read once, and each result written once."""

    def needed_bytes(self) -> int:
        """The memory that it takes to draw the inputs and check the results."""

    def flops(self) -> int:
        """The operations of QK and PV, over the query-key pairs that the masks leave."""

    def baselines(self) -> dict[str, Self]:
        """Other cases of Foveal's, by name, that show what this format or mode costs."""

    def __hash__(self) -> int: ...

    def _asdict(self) -> dict[str, Any]: ...

    def _replace(self, *args: Any, **changes: Any) -> Self: ...


class Inputs(Protocol):
    """A NamedTuple of a `case` and its input tensors. Each implementation has its own `out`."""

    def keywords(self) -> dict[str, Any]:
        """The arguments of the family's op, apart from `out` and `backend`."""

    def new_out(self) -> torch.Tensor:
        """An output tensor filled with NaN, so that a row that is not written shows."""

    def _replace(self, *args: Any, **changes: Any) -> Self: ...


class Grid(NamedTuple):
    """Each variant at each batch size and length. A published group is a list of these."""

    variants: Sequence[Case]
    batches: tuple[int, ...] = BATCHES
    keys: tuple[int, ...] = KEYS
    backend: str | None = None  # replaces the default; such a grid needs a GPU
    if_it_fits: bool = False  # a case that does not fit in memory is skipped, not refused
    peers: tuple[str, ...] | None = None  # the names of the peers to time; None for all


class Job(NamedTuple):
    """One row to measure: a case on a back end."""

    case: Case
    backend: str
    group: str = ""  # the published group that it belongs to
    if_it_fits: bool = False
    peers: tuple[str, ...] | None = None
    number: int = 0  # its place in the family's sweep, counted from 1

    def wants(self, peer: str) -> bool:
        return self.peers is None or peer in self.peers


def without_modes(case: Case) -> Case:
    """The case with the options off that change neither its inputs nor its expected results."""
    modes = {"batch_invariant", "lse", "spaced"}.intersection(case._asdict())
    return case._replace(**dict.fromkeys(modes, False))


def recorded_lengths(requests: Sequence[tuple[int, int]]) -> str:
    """A case's `lengths` for requests with these numbers of tokens and keys."""
    return " ".join(f"{tokens}:{keys}" for tokens, keys in requests)


def recorded_requests(lengths: str) -> list[tuple[int, int]]:
    """The inverse, which is empty for the kinds in LENGTHS."""
    pairs = (request.split(":") for request in lengths.split() if lengths not in LENGTHS)
    return [(int(tokens), int(keys)) for tokens, keys in pairs]


def spread(batch: int, keys: int, lengths: str) -> list[int]:
    """The recorded lengths, or some that add up to `batch * keys`.

    Log-uniform ones span a factor of 256.
    """
    if recorded := recorded_requests(lengths):
        return [length for _, length in recorded]
    weights = [1.0] * batch
    if lengths == "one-long":
        weights[0] = max(batch - 1, 1)
    elif lengths == "log-uniform":
        draw = random.Random(0)
        weights = [256 ** draw.random() for _ in weights]
    unit = batch * keys / sum(weights)
    ends = [0, *(round(unit * weight) for weight in itertools.accumulate(weights))]
    return [end - start for start, end in itertools.pairwise(ends)]


def token_ends(batch: int, keys: int, lengths: str, decode: bool) -> list[int]:
    """The keys up to each query token: one token of each request, or the last ones of a prompt."""
    if decode:
        return spread(batch, keys, lengths)
    return list(range(keys - batch + 1, keys + 1))


def check_prompt_lengths(*lengths: str) -> None:
    if set(lengths) - {"equal"}:
        raise ValueError(
            "--lengths is given, but a prefill is one prompt; drop it, or pass --decode"
        )


def check_prompt_keys(tokens: int, keys: int) -> None:
    if tokens > keys:
        raise ValueError(f"--keys is {keys}; pass at least the prompt's {tokens} tokens")


def causal_pairs(tokens: int, keys: int, window: int = 0) -> int:
    """The number of query-key pairs under a causal mask. A window of 0 means no window."""

    def of_prompt(length: int) -> int:
        growing = min(length, window or length)
        return growing * (growing + 1) // 2 + (length - growing) * window

    return of_prompt(keys) - of_prompt(max(keys - tokens, 0))


def window_sides(window: int) -> tuple[int, int] | None:
    """A causal window of `window` keys, as the `(left, right)` that attention ops take."""
    return (window - 1, 0) if window else None


def mode_names(lengths: str, spaced: bool, batch_invariant: bool = False) -> list[str]:
    """The last parts of a table's title, from the fields that the families share."""
    names = [f"{lengths if lengths in LENGTHS else 'recorded'} lengths"] * (lengths != "equal")
    return names + ["spaced"] * spaced + ["batch-invariant"] * batch_invariant


def normal(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Normal random values, drawn in slices because a cache may fill the GPU's memory."""
    drawn = torch.empty(shape, dtype=dtype, device=generator.device)
    for part in drawn.view(-1).split(_SLICE):
        if dtype.itemsize == 1:
            part.copy_(torch.empty_like(part, dtype=torch.bfloat16).normal_(generator=generator))
        else:
            part.normal_(generator=generator)
    return drawn


def with_scale(data: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor | Quantized:
    """A tensor as an op takes it: plain, or wrapped with its scales. Plain bytes are int4."""
    if scale is None:
        return data
    return Quantized(data, scale, INT4.name if data.dtype == torch.uint8 else None)


def copy_of(inputs: Any) -> Any:
    """Copy nested NamedTuples, and clone all their tensors."""
    if isinstance(inputs, tuple):
        return type(inputs)(*map(copy_of, inputs))
    return inputs.clone() if isinstance(inputs, torch.Tensor) else inputs


# The sweep: seeded random shapes, of the kinds that each family lists.


# A repeated value is drawn twice as often.
SKEWS = "log-uniform", "log-uniform", "one-long", "equal"
# The upper limits bound a case's time. Below the lower one, a cold L2 takes too many copies.
_LEAST_BYTES, _MOST_BYTES, _MOST_NEEDED_BYTES, _MOST_FLOPS = 1 << 20, 1 << 30, 12 << 30, 1.5e12
_TRIES = 1000


class Span(NamedTuple):
    """The integers from `low` to `high`, drawn log-uniformly."""

    low: int
    high: int


class Draw(NamedTuple):
    """A number of random cases, which cycle through the variants.

    The variants should share their binaries, to keep compilation short.
    """

    cases: int
    variants: Sequence[Case]
    fields: Mapping[str, Span | Sequence[Any]]  # the values that each field may take


def _value(values: Span | Sequence[Any], share: float) -> Any:
    if isinstance(values, Span):
        return int(values.low * ((values.high + 1) / values.low) ** share)
    return values[int(share * len(values))]


def _is_modest(case: Case) -> bool:
    has_room = case.needed_bytes() <= _MOST_NEEDED_BYTES
    return (
        _LEAST_BYTES <= case.least_bytes() <= _MOST_BYTES
        and has_room
        and case.flops() <= _MOST_FLOPS
    )


def _case(variant: Case, fields: Mapping[str, Span | Sequence[Any]], seed: int) -> Case:
    source = random.Random(seed)  # only `.random()` is stable across versions of Python
    for _ in range(_TRIES):
        case = variant._replace(**{name: _value(x, source.random()) for name, x in fields.items()})
        if _is_modest(case):
            return case
    raise ValueError(f"fields is {fields}, which gives no modest case of {variant}; change them")


def drawn_cases(draws: Sequence[Draw]) -> list[Case]:
    found: list[Case] = []
    for count, variants, fields in draws:
        for nth in range(count):
            found.append(_case(variants[nth % len(variants)], fields, len(found)))
    return found


# Peers: other libraries' kernels, which are timed if they can be imported.


FA3_MODULE = "vllm.vllm_flash_attn._vllm_fa3_C"
FLASH_MLA_MODULE = "vllm.third_party.flashmla.flash_mla_interface"

Attend = Callable[[], Any]  # returns the rows of `out` in order, in any shape, or gradients
Prepare = Callable[[Sequence[Any]], list[Attend]]  # makes a call for each copy of the inputs


class Peer(NamedTuple):
    """One kernel of a library."""

    name: str
    kernel: str  # how messages refer to it
    module: str  # importing this fails if the kernel is missing
    nearest: Callable[[Any], Case | None]  # the closest case that it supports, if any
    prepare: Prepare  # does the peer's planning, which is not timed
    arch: str | None = "sm_90"  # None for any GPU
    package: str = "vllm"
    flag: str | None = None  # if set, the peer is timed only with this flag
    is_triton: bool = False  # its variants can be compiled in parallel threads
    only_moves_bytes: bool = False  # such a kernel is a ceiling, so the sweep leaves it out


def each(prepare: Callable[[Any], Attend]) -> Prepare:
    """Make a `Prepare` for an implementation whose calls share no state."""
    return lambda copies: list(map(prepare, copies))


def peer_window(window: int) -> tuple[int, int]:
    """A causal window in the form of flash-attn and the libraries that follow it."""
    return window_sides(window) or (-1, -1)


def find_peers(
    peers: Sequence[Peer], target: Target, cases: Sequence[Case]
) -> tuple[dict[Peer, str], list[str]]:
    """The peers of these cases that can run here, with their versions, and why others cannot."""
    found, notes = {}, []
    for peer in peers:
        untimed = f"{peer.name} is not timed"
        if not any(map(peer.nearest, cases)):
            if peer.flag:
                notes.append(f"{untimed}, despite {peer.flag}: it is a peer of none of the cases.")
        elif not target.is_gpu or peer.arch not in (None, target.arch):
            needed = f"an {peer.arch} GPU" if peer.arch else "a GPU"
            notes.append(f"{untimed}: {peer.kernel} needs {needed}.")
        else:
            try:
                importlib.import_module(peer.module)
                found[peer] = f"{peer.package} {importlib.metadata.version(peer.package)}"
            except Exception as error:  # a library built for another torch fails in many ways
                remedy = f"`pip install {peer.package}` brings {peer.kernel}"
                notes.append(f"{untimed} ({error}). {remedy}.")
    return found, notes


# A family's description, and the helpers for writing its flags.


Flag = dict[str, Any]  # the keywords of `add_argument`
Shapes = tuple[tuple[int, ...], tuple[int, ...]]  # batch sizes, and lengths


def with_out(op: Callable[..., Any], inputs: Inputs) -> Attend:
    return partial(op, **inputs.keywords(), out=inputs.new_out())


class Family(NamedTuple):
    """All that the command line, the measuring and the tables know about one op family."""

    name: str  # of its command, and in its result files
    title: str
    op: Callable[..., Any]
    case_type: Any  # a NamedTuple that fits `Case`
    queries_heading: str  # of the table column that shows `Case.queries`
    groups: Mapping[str, Sequence[Grid]]  # the published cases
    flags: Mapping[str, Flag]  # the family's own flags, which choose variants
    variants: Callable[[argparse.Namespace], Sequence[Case]]  # the caller sets batch and keys
    make_inputs: Callable[[Any, torch.device], Inputs]
    expected: Callable[[Any], Any]  # computes, from the inputs, what `judge` compares with
    peers: Sequence[Peer]
    check: Callable[[Any], None] = lambda case: None  # raises for flags that do not go together
    without_gpu: Callable[[Any], Case] = lambda case: case  # shrinks a published or swept case
    is_basic: Callable[[Any], bool] = lambda case: False  # headline cases get more detailed tables
    sweep: Sequence[Draw] = ()
    shapes: Shapes = BATCHES, KEYS  # used unless a flag or a group says otherwise
    cpu_shapes: Shapes = (2, 8), (128, 1024)
    bind: Callable[[Callable[..., Any], Any], Attend] = with_out  # makes Foveal's timed call
    judge: Callable[[Any, Sequence[Any]], dict[str, Any]] = accuracy.judge
    runs_on_meta: bool = True  # if not, its binaries are found by calling it on real inputs
    # A compute-bound family is timed in turns with its rivals, and shows peak memory, not GB/s.
    is_compute_bound: bool = False


class Task(NamedTuple):
    """One family's part of a run."""

    family: Family
    jobs: Sequence[Job]
    peers: Sequence[Peer]


def _between(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is out of range; pass {low} to {high}")
        return int(text)

    return integer


def numbers(low: int, high: int, help: str) -> Flag:
    return {"type": _between(low, high), "nargs": "+", "metavar": "N", "help": help}


def number(low: int, high: int, default: int | None, help: str) -> Flag:
    help += f"; default: {default}" * (default is not None)
    return {"type": _between(low, high), "default": default, "metavar": "N", "help": help}


def choices(names: Sequence[str], help: str) -> Flag:
    return {"choices": names, "nargs": "+", "help": help}


def switch(help: str) -> Flag:
    return {"action": "store_true", "help": help}


INVARIANT_FLAG = {"--invariant": switch("batch_invariant=True, beside the default mode")}


def varied[C: Case](plain: C, args: argparse.Namespace) -> list[C]:
    """Vary `plain` over every combination of the flags that are named after its fields."""
    given = {
        name: vars(args).get(name) for name in plain._asdict() if name not in ("batch", "keys")
    }
    values = {name: some for name, some in given.items() if isinstance(some, list)}
    return [
        plain._replace(**dict(zip(values, chosen, strict=True)))
        for chosen in itertools.product(*values.values())
    ]


def check_heads(heads: int, kv_heads: int, sizes: Mapping[str, int]) -> None:
    """Check the GQA ratio and the head dims. `sizes` maps each flag to its head dim."""
    if heads % kv_heads:
        raise ValueError(
            f"--heads is {heads}, and --kv-heads {kv_heads}; pass a multiple of the KV heads"
        )
    for flag, size in sizes.items():
        if size % HEAD_STEP:
            raise ValueError(f"{flag} is {size}; pass a multiple of {HEAD_STEP}")
    check_head_sizes(("--head-size", "--value-size"), sizes["--head-size"], sizes["--value-size"])
