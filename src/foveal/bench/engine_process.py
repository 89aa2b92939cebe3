"""One vLLM engine of `bench engine`. It takes the paths of a pickled Job, and of its answer."""

import contextlib
import json
import pickle
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import vllm

from foveal.bench import calls
from foveal.bench.engine import OWN_TOKENS, Job, Workload
from foveal.integrations._engines import warm_up_seconds

_FIRST_LENGTHS = 9000, 3, 700, 5000  # of the first requests, which show a compile after start-up
_FIRST_NEW_TOKENS = 8

Prompts = list[list[int]]


class _Client:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._llm, self._random = vllm.LLM(**settings), random.Random(0)
        self.config = self._llm.llm_engine.vllm_config
        vocabulary = self.config.model_config.get_vocab_size()
        self._tokens = range(vocabulary // 10, vocabulary * 9 // 10)  # special ones are at the ends

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()

    def draw(self, length: int) -> list[int]:
        return self._random.choices(self._tokens, k=length)

    def generate(self, prompts: Prompts, new_tokens: int) -> tuple[float, list[Any]]:
        """The seconds that it took, and each request's statistics."""
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
        )
        inputs, start = [{"prompt_token_ids": x} for x in prompts], time.perf_counter()
        outputs = self._llm.generate(inputs, sampling, use_tqdm=False)
        return time.perf_counter() - start, [x.metrics for x in outputs]

    def has_room(self, workload: Workload) -> bool:
        """Whether the cache holds all that must stay cached."""
        cache = self.config.cache_config
        own = workload.samples * (OWN_TOKENS + workload.new_tokens + cache.block_size)
        needed = workload.prompts * (workload.longest + own) * workload.is_cached
        return bool(needed <= cache.num_gpu_blocks * cache.block_size)

    def runs(self, workload: Workload, count: int) -> Iterator[Prompts]:
        """The requests of each run. A cached prompt stays, and only what follows it is new."""
        span = workload.shortest, workload.longest
        lengths = [self._random.randint(*span) for _ in range(workload.prompts)]
        if not workload.is_cached:
            yield from (list(map(self.draw, lengths)) for _ in range(count))
            return
        cached = list(map(self.draw, lengths))
        self.generate(cached, 1)
        for _ in range(count):
            yield [x + self.draw(OWN_TOKENS) for x in cached for _ in range(workload.samples)]

    def describe(self) -> dict[str, Any]:
        return self._llm.collective_rpc("describe_attention")[0]


class WorkerExtension:
    """vLLM mixes this into its workers, which may be other processes, and which have the layers."""

    vllm_config: Any

    def describe_attention(self) -> dict[str, Any]:
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        names = {x.get_attn_backend().get_name() for x in layers if hasattr(x, "get_attn_backend")}
        return {"backends": sorted(names), "warm_up_s": round(warm_up_seconds(), 1)}


def _figures(
    workload: Workload, prompts: Prompts, seconds: float, requests: Sequence[Any]
) -> dict[str, float]:
    """The rate counts the tokens that were computed: new ones, and uncached ones of the prompts."""
    later = workload.new_tokens - 1
    tokens = len(prompts) * (later + OWN_TOKENS)
    if workload.is_decode_only:
        seconds = max(x.last_token_ts for x in requests) - min(x.first_token_ts for x in requests)
        tokens = len(prompts) * later
    elif not workload.is_cached:
        tokens = len(prompts) * later + sum(map(len, prompts))
    figures = {
        "tokens_s": tokens / seconds,
        "first_token_ms": 1e3 * statistics.median(x.first_token_latency for x in requests),
    }
    if later:
        spans = (x.last_token_ts - x.first_token_ts for x in requests)
        figures["between_tokens_ms"] = 1e3 * statistics.median(spans) / later
    return figures


def _each_run(client: _Client, job: Job, run: Callable[[Workload, Prompts], Any]) -> dict[str, Any]:
    found = {}
    for name, workload in job.workloads.items():
        if client.has_room(workload):
            found[name] = [run(workload, x) for x in client.runs(workload, job.runs)]
        else:
            print(f"{name} is skipped: the cache cannot hold it; lower --batch or --keys")
    return found


def _timed(client: _Client, job: Job, start_s: float) -> dict[str, Any]:
    def run(workload: Workload, prompts: Prompts) -> dict[str, float]:
        return _figures(workload, prompts, *client.generate(prompts, workload.new_tokens))

    longest = client.config.model_config.max_model_len - _FIRST_NEW_TOKENS
    first = [client.draw(min(length, longest)) for length in _FIRST_LENGTHS]
    return {
        "version": vllm.__version__,
        **client.describe(),
        "start_s": round(start_s, 1),
        "first_requests_s": round(client.generate(first, _FIRST_NEW_TOKENS)[0], 3),
        "workloads": _each_run(client, job, run),
    }


def _recorded(client: _Client, job: Job) -> list[dict[str, Any]]:
    recorder = calls.Recorder()

    def run(workload: Workload, prompts: Prompts) -> None:
        with recorder.recording():
            client.generate(prompts, workload.new_tokens)

    _each_run(client, job, run)
    return recorder.sample()


def main(task: str, answer: str) -> None:
    job, start = pickle.loads(Path(task).read_bytes()), time.perf_counter()
    with contextlib.closing(_Client(job.settings)) as client:
        start_s = time.perf_counter() - start
        found = _recorded(client, job) if job.records else _timed(client, job, start_s)
        Path(answer).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
