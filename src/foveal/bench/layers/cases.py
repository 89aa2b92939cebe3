"""The cases of `bench layers`: a whole attention layer of transformers, with its projections."""

from typing import NamedTuple, Self

from foveal.bench.cases import Grid, causal_pairs, mode_names

LAYERS = PREFILL, DECODE, LATENT = "llama-prefill", "llama-decode", "deepseek-decode"
HEADS = {PREFILL: 32, DECODE: 32, LATENT: 128}  # of Llama-3-8B and DeepSeek-V3
SIZE, GROUP = 128, 4  # of a head; Llama's query heads for each KV head
RANK, ROPE, Q_RANK = 512, 64, 1536
SHAPES = (32,), (8192,)


class Case(NamedTuple):
    batch: int
    keys: int  # of a prompt, or in the cache before a decode
    layer: str = PREFILL
    heads: int = HEADS[PREFILL]  # the hidden size is in proportion
    spaced: bool = False

    @property
    def tokens(self) -> int:
        return self.keys if self.layer == PREFILL else 1

    @property
    def past(self) -> int:
        return 0 if self.layer == PREFILL else self.keys

    @property
    def hidden_size(self) -> int:
        return self.heads * (56 if self.layer == LATENT else SIZE)

    @property
    def key_width(self) -> int:
        """The values that the cache holds for a token."""
        return RANK + ROPE if self.layer == LATENT else 2 * SIZE * self.heads // GROUP

    @property
    def weights(self) -> int:
        shared = self.hidden_size * (self.key_width + self.heads * SIZE)
        if self.layer != LATENT:
            return shared + self.hidden_size * self.heads * SIZE
        queries = Q_RANK * (self.hidden_size + self.heads * (SIZE + ROPE))
        return shared + queries + RANK * self.heads * 2 * SIZE

    @property
    def shape(self) -> str:
        return f"{self.batch} x {self.keys}"

    @property
    def queries(self) -> str:
        return f"{self.layer}, {self.heads}"

    @property
    def is_basic(self) -> bool:
        return False

    def variant(self, is_basic: bool) -> list[str]:
        return ["bf16", "DynamicCache", *mode_names("equal", self.spaced)]

    def least_bytes(self) -> int:
        each = (self.past + self.tokens) * self.key_width + 2 * self.tokens * self.hidden_size
        return 2 * (self.weights + self.batch * each)

    def needed_bytes(self) -> int:
        """transformers expands all latent keys, once in its graph and once for the check."""
        expanded = 2 * self.batch * self.keys * self.heads * (3 * SIZE + ROPE)
        return 8 * self.least_bytes() + 2 * expanded * (self.layer == LATENT)

    def flops(self) -> int:
        widths = 2 * RANK + ROPE if self.layer == LATENT else 2 * SIZE
        pairs = causal_pairs(self.tokens, self.past + self.tokens)
        return 2 * self.batch * (self.tokens * self.weights + pairs * self.heads * widths)

    def baselines(self) -> dict[str, Self]:
        return {}

    def drawn(self) -> Self:
        return self._replace(spaced=False)


GROUPS = {layer: [Grid([Case(1, 1, layer, HEADS[layer])], *SHAPES)] for layer in LAYERS}
