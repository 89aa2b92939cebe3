"""The cases of `bench sparse`: what one is, the work in it, and the published ones."""

from typing import NamedTuple

from foveal.bench.cases import Grid, mode_names, spread
from foveal.bench.mla.cases import RANK, WIDTH
from foveal.bench.timing import cold_copies
from foveal.formats import RECORD_BYTES

STEPS = LOGITS, TOP_K, SELECT, ATTEND = "indexer_logits", "top_k", "select_keys", "sparse_mla"
DEEP_GEMM, SGLANG, BOTH = "DeepGEMM", "SGLang", "DeepGEMM + SGLang"
TORCH, FLASH_MLA, WRITE, GATHER = "torch.topk", "FlashMLA", "write only", "gather only"
PAGE_SIZE, MODEL_COUNT = 64, 2048
_CHECK_BYTES = 2048  # for each key of a request, which the check holds in float64


class Case(NamedTuple):
    """One step of the pipeline, for the last tokens of a prompt or for a token of each request."""

    batch: int  # query tokens
    keys: int  # of the prompt, or the mean of the requests
    step: str = LOGITS
    decode: bool = False
    heads: int = 64  # of the indexer, except in `sparse_mla`
    head_size: int = 128  # of the indexer
    selected: int = MODEL_COUNT  # keys, by each token
    lengths: str = "equal"  # of a decode's requests
    spaced: bool = False

    def __str__(self) -> str:
        return ", ".join([self.shape, self.queries, *self.variant(False)])

    @property
    def shape(self) -> str:
        return f"{self.batch} x {self.keys}"

    @property
    def queries(self) -> str:
        size = WIDTH if self.step == ATTEND else self.head_size
        parts = ["decode" if self.decode else "prefill", f"{self.heads} x {size}"]
        is_unusual = self.selected != MODEL_COUNT and self.step != LOGITS
        return ", ".join(parts + [f"best {self.selected}"] * is_unusual)

    @property
    def is_basic(self) -> bool:
        return False

    def variant(self, is_basic: bool) -> list[str]:
        return [self.step, *mode_names(self.lengths, self.spaced)]

    def ends(self) -> list[int]:
        """The keys that each token sees."""
        if self.decode:
            return spread(self.batch, self.keys, self.lengths)
        return list(range(self.keys - self.batch + 1, self.keys + 1))

    @property
    def longest(self) -> int:
        """The most keys that a token sees."""
        return max(self.ends())

    def pairs(self) -> int:
        """Of a token and a key that the step works on."""
        return sum(min(end, self.selected) if self.step == ATTEND else end for end in self.ends())

    def _stored_keys(self) -> int:
        return self.keys * (self.batch if self.decode else 1)

    def _key_bytes(self) -> int:
        if self.step == ATTEND:
            return RECORD_BYTES if self.decode else 2 * WIDTH
        return self.head_size + 4

    def least_bytes(self) -> int:
        indices, logits = 4 * self.batch * self.selected, 4 * self.pairs()
        if self.step == TOP_K:
            return logits + indices
        keys = min(self._stored_keys(), self.pairs()) * self._key_bytes()
        if self.step == ATTEND:
            return keys + indices + 2 * self.batch * self.heads * (WIDTH + RANK)
        queries = self.batch * self.heads * self._key_bytes()  # a weight is as long as a scale
        return keys + queries + (logits if self.step == LOGITS else indices)

    def needed_bytes(self) -> int:
        """A copy holds the keys that no token selects, too. All rivals' outputs exist at once."""
        cache = self._stored_keys() * self._key_bytes()
        copy = cache * (self.step != TOP_K) + 3 * self.least_bytes()
        drawing = 2 * cache + 12 * self.batch * self.longest
        return copy * cold_copies(self.least_bytes()) + drawing + _CHECK_BYTES * self.longest

    def flops(self) -> int:
        size = {TOP_K: 0, ATTEND: WIDTH + RANK}.get(self.step, self.head_size)
        return 2 * self.pairs() * self.heads * size

    def baselines(self) -> dict[str, "Case"]:
        return {}

    def drawn(self) -> "Case":
        return self._replace(spaced=False)


KEYS = 8192, 32768


def _prefill(step: str, *peers: str, heads: int = 64, head_size: int = 128) -> Grid:
    return Grid([Case(1, 1, step, False, heads, head_size)], (4096,), KEYS, peers=peers)


def _decode(step: str, *peers: str, heads: int = 64, batch: int = 64) -> Grid:
    return Grid([Case(1, 1, step, True, heads)], (batch,), KEYS, peers=peers)


GROUPS = {
    "logits": [_prefill(LOGITS, DEEP_GEMM), _decode(LOGITS, DEEP_GEMM)],
    "small-logits": [_prefill(LOGITS, WRITE, heads=4, head_size=64)],
    "top-k": [_prefill(TOP_K, SGLANG, TORCH), _decode(TOP_K, SGLANG, TORCH)],
    "select": [_prefill(SELECT, BOTH), _decode(SELECT, BOTH)],
    "prefill-128": [_prefill(ATTEND, FLASH_MLA, heads=128)],
    "prefill-16": [_prefill(ATTEND, FLASH_MLA, GATHER, heads=16)],
    "decode-128": [_decode(ATTEND, FLASH_MLA, heads=128, batch=128)],
    "decode-16": [_decode(ATTEND, FLASH_MLA, heads=16, batch=128)],
}
