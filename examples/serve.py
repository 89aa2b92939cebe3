"""Continuous batching for the MODELS of transformers, over a paged cache.

Each step fills a budget of tokens with decodes and chunks of prompts, from the oldest request on.
A layer serves them all with one `append_kv` and one `paged_attention`. On a GPU a step is a CUDA
graph: its shapes are fixed, and only the contents of its index tensors change.

    python examples/serve.py [model]
"""

import itertools
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

import foveal

PAGE_SIZE = 16
# `attend` gets no mask, so it suits only models whose layers pass on all that they need.
MODELS = "llama", "mistral", "qwen2", "phi3", "starcoder2"


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then all that has been generated
    limit: int  # the most tokens in all
    cached: int = 0
    pages: list[int] = field(default_factory=list)


def attend(module: Any, *heads: Any, scaling: float, step: "Step", **options: Any) -> Any:
    """Takes q, k and v as `[1, heads, tokens, size]`, with all requests' tokens in a row."""
    cache, window = step.engine.cache[module.layer_idx], options.get("sliding_window")
    q, k, v = (x[0].transpose(0, 1).to(cache.dtype) for x in heads[:3])
    foveal.append_kv((cache[0], cache[1]), (k, v), step.slots)
    out = foveal.paged_attention(
        q, cache[0], cache[1], step.batch, max_q_len=step.max_q_len, softmax_scale=scaling,
        window=window and (window - 1, 0),
    )  # fmt: skip
    return out[None].to(heads[0].dtype), None


class Step:
    """A forward pass of so many tokens. Those that a step does not need belong to no request."""

    def __init__(self, engine: "Engine", tokens: int, max_q_len: int) -> None:
        self.engine, self.max_q_len, requests = engine, max_q_len, engine.max_requests
        self.sizes = [tokens] * 3 + [requests + 1, requests, requests * engine.max_pages]
        self.inputs = torch.zeros(sum(self.sizes), dtype=torch.int32, device=engine.cache.device)
        parts = self.inputs.split(self.sizes)
        self.ids, self.positions, self.slots, self.offsets, lengths, table = parts
        self.batch = foveal.Batch.paged(lengths, table.view(requests, -1), q_indptr=self.offsets)
        self.slots.fill_(-1)
        self.graph = torch.cuda.CUDAGraph() if self.inputs.is_cuda else None
        if self.graph:
            self.forward()  # compiles the kernels
            with torch.cuda.graph(self.graph):
                self.chosen = self.forward()

    @torch.no_grad()
    def forward(self) -> torch.Tensor:
        """The greedy token after each request's last."""
        out = self.engine.model(
            self.ids[None], position_ids=self.positions[None], use_cache=False,
            logits_to_keep=(self.offsets[1:] - 1).clamp_min(0), step=self,
        )  # fmt: skip
        return out.logits[0].argmax(-1)

    def run(self, chunks: dict[Request, range]) -> list[int]:
        spots = [(request, at) for request, chunk in chunks.items() for at in chunk]
        width = self.engine.max_pages
        parts = (
            ([request.tokens[at] for request, at in spots], 0),
            ([at for _, at in spots], 0),
            ([r.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for r, at in spots], -1),
            ([0, *itertools.accumulate(map(len, chunks.values()))], len(spots)),
            ([chunk.stop for chunk in chunks.values()], 0),
            ([page for r in chunks for page in r.pages + [0] * (width - len(r.pages))], 0),
        )
        values = []
        for (part, padding), size in zip(parts, self.sizes, strict=True):
            values += part + [padding] * (size - len(part))
        self.inputs.copy_(torch.tensor(values, dtype=torch.int32))
        if self.graph:
            self.graph.replay()
        return (self.chosen if self.graph else self.forward()).tolist()


class Engine:
    """Takes the model over: it cannot `generate` until its attention is set back.
    `budget` is the tokens of a step, and `max_pages` the pages of a request."""

    def __init__(
        self, model: Any, pages: int, max_pages: int, max_requests: int = 8, budget: int = 256
    ) -> None:
        config, self.model, self.budget = model.config, model, budget
        if config.model_type not in MODELS:
            raise ValueError(f"model is of type {config.model_type!r}; pass one of {MODELS}")
        if (rope := config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
            raise ValueError(f"model has {rope} RoPE, which varies with the batch; use generate")
        transformers.AttentionInterface.register("serving", attend)
        model.set_attn_implementation("serving")
        self.max_pages, self.max_requests = min(max_pages, pages), min(max_requests, budget)
        shape = config.num_hidden_layers, 2, pages, PAGE_SIZE, config.num_key_value_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        dtype = torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float16
        self.cache = torch.empty(*shape, size, dtype=dtype, device=model.device)
        stops = model.generation_config.eos_token_id
        self.stops = stops if isinstance(stops, list) else [stops]
        self.free, self.waiting, self.running = list(range(pages)), deque(), []
        self.decode, self.mixed = Step(self, self.max_requests, 1), Step(self, budget, budget)

    def add(self, prompt: list[int], max_new_tokens: int) -> Request:
        request = Request(list(prompt), len(prompt) + max_new_tokens)
        if not 0 < len(prompt) < request.limit <= (room := self.max_pages * PAGE_SIZE):
            raise ValueError(f"pass a prompt and max_new_tokens of 1 or more, {room} at most")
        self.waiting.append(request)
        return request

    def release(self, request: Request) -> None:
        self.running.remove(request)
        self.free += request.pages
        request.pages, request.cached = [], 0

    def reserve(self, request: Request) -> bool:
        """Pages for all its tokens, if there are enough."""
        needed = -(-len(request.tokens) // PAGE_SIZE) - len(request.pages)
        if fits := needed <= len(self.free):
            request.pages += [self.free.pop() for _ in range(needed)]
        return fits

    def schedule(self) -> dict[Request, range]:
        """The oldest first. If pages run out, the youngest waits, and is computed again later."""
        while not all(map(self.reserve, self.running)):
            self.waiting.appendleft(self.running[-1])
            self.release(self.running[-1])
        while self.waiting and len(self.running) < self.max_requests:
            if not self.reserve(self.waiting[0]):
                break
            self.running.append(self.waiting.popleft())
        chunks, left = {}, self.budget
        for request in self.running:
            if count := min(len(request.tokens) - request.cached, left):
                chunks[request], left = range(request.cached, request.cached + count), left - count
        return chunks

    def serve(self) -> Iterator[Request]:
        """Yields requests as they finish. More may be added meanwhile."""
        while chunks := self.schedule():
            step = self.decode if max(map(len, chunks.values())) == 1 else self.mixed
            for (request, chunk), token in zip(chunks.items(), step.run(chunks), strict=False):
                request.cached = chunk.stop
                if request.cached == len(request.tokens):
                    request.tokens.append(token)
                    if token in self.stops or len(request.tokens) == request.limit:
                        self.release(request)
                        yield request


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    engine = Engine(model, pages=64, max_pages=16)
    for prompt in "The capital of France is", "def fibonacci(n):", "Attention is":
        engine.add(tokenizer.encode(prompt), 24)
    for request in engine.serve():
        print(repr(tokenizer.decode(request.tokens)))


if __name__ == "__main__":
    main(*sys.argv[1:])
