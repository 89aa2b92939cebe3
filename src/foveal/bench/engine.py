"""`bench engine`: a whole model in vLLM, with Foveal and with the back end that vLLM chooses.

Each engine runs in a process of its own, which is `engine_process.py`, and meets the same prompts.
"""

import importlib.util
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console

from foveal.bench.result import DEFAULT, ENGINE, FOVEAL, Result, new_result


class Workload(NamedTuple):
    """Requests that arrive all at once. Every run of it has new prompts."""

    prompts: int
    shortest: int
    longest: int
    new_tokens: int
    samples: int = 1  # the requests of each prompt
    # The prompts are in the prefix cache before the timing, and each request adds a few tokens.
    is_cached: bool = False
    is_decode_only: bool = False  # the time counts from the first new token

    def resized(self, prompts: int | None, longest: int | None, new: int | None) -> "Workload":
        longest = longest or self.longest
        return self._replace(
            prompts=prompts or self.prompts,
            shortest=max(self.shortest * longest // self.longest, 1),
            longest=longest,
            new_tokens=new if new and self.new_tokens > 1 else self.new_tokens,
        )


WORKLOADS = {
    "chat": Workload(64, 200, 3000, 128),
    "prompts": Workload(8, 8192, 8192, 1),
    "rollouts": Workload(8, 8192, 8192, 128, samples=16, is_cached=True),
    "decode": Workload(64, 16384, 16384, 128, is_cached=True, is_decode_only=True),
}
_PROCESS = "foveal.bench.engine_process"
OWN_TOKENS = 8  # that a request adds to a cached prompt

# Models with dummy weights, which need no download. A small vocabulary keeps the sampler out of it.
_DUMMY = {"vocab_size": 2048, "max_position_embeddings": 40960, "dtype": "bfloat16"}
DUMMY_MODELS: dict[str, dict[str, Any]] = {
    # The sizes of Qwen3-8B.
    "dummy-gqa": _DUMMY | {
        "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 36,
        "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32,
        "num_key_value_heads": 8, "head_dim": 128,
    },
    # The depth and width of DeepSeek-V2-Lite, without experts. Its 16 heads are also what a GPU has
    # of DeepSeek-V3's at a tensor parallelism of 8.
    "dummy-mla": _DUMMY | {
        "model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"],
        "num_hidden_layers": 27, "first_k_dense_replace": 27, "moe_layer_freq": 1,
        "hidden_size": 2048, "intermediate_size": 10944, "num_attention_heads": 16,
        "num_key_value_heads": 16, "q_lora_rank": 256, "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    },
}  # fmt: skip


class Job(NamedTuple):
    """What one engine's process does."""

    settings: dict[str, Any]  # the arguments of `vllm.LLM`
    workloads: dict[str, Workload]
    runs: int
    records: bool = False  # It notes Foveal's calls instead of timing them.


def _run(job: Job, folder: Path, console: Console) -> Any:
    """The engine's output goes to stderr, since stdout is for the result."""
    task, answer = folder / "job.pickle", folder / "answer.json"
    task.write_bytes(pickle.dumps(job))
    answer.unlink(missing_ok=True)
    name = job.settings.get("attention_backend", "its default back end")
    console.print(f"Starting vLLM with {name}{', to record its calls' * job.records}.")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that all requests arrive before the first step
        "VLLM_NO_USAGE_STATS": "1",
    }
    command = sys.executable, "-P", "-m", _PROCESS, task, answer
    if subprocess.run(command, env=environment, stdout=2, check=False).returncode:
        raise ValueError(f"vLLM with {name} failed, for the reason above; mend MODEL or the flags")
    return json.loads(answer.read_text())


def _settings(model: str, folder: Path, workloads: Sequence[Workload]) -> dict[str, Any]:
    settings = {
        "model": model,
        "worker_extension_cls": f"{_PROCESS}.WorkerExtension",
        "skip_tokenizer_init": True,
        "disable_log_stats": False,  # the requests' times come with the statistics
        "enable_prefix_caching": True,
        "max_model_len": max(x.longest + OWN_TOKENS + x.new_tokens for x in workloads),
        "max_num_seqs": max(x.prompts * x.samples for x in workloads),
    }
    if model in DUMMY_MODELS:
        (folder / model).mkdir()
        (folder / model / "config.json").write_text(json.dumps(DUMMY_MODELS[model]))
        settings |= {"model": str(folder / model), "load_format": "dummy"}
    return settings


def _medians(runs: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: round(statistics.median(x[name] for x in runs), 3) for name in runs[0]}


def run(
    model: str,
    job: Job,
    engines: Sequence[str],
    device: torch.device,
    console: Console,
    keep: Callable[[Result], None],
) -> Result:
    """`job.settings` are the user's, which replace ours. If it `records`, one more engine does.

    `keep` gets the result after each engine, so one that fails does not lose the others.
    """
    if importlib.util.find_spec("vllm") is None:
        raise ValueError("bench engine needs vLLM; pip install 'vllm==0.36.*'")
    result = new_result(ENGINE, device)
    result.update(model=model, settings=job.settings, engines={})
    result["workloads"] = {name: x._asdict() for name, x in job.workloads.items()}
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        plain = _settings(model, folder, list(job.workloads.values())) | job.settings
        settings = {DEFAULT: plain, FOVEAL: plain | {"attention_backend": "FOVEAL"}}
        for name in engines:
            found = _run(job._replace(settings=settings[name], records=False), folder, console)
            result["versions"]["vllm"] = found.pop("version")
            found["workloads"] = {key: _medians(runs) for key, runs in found["workloads"].items()}
            if not found["workloads"]:
                raise ValueError("the cache holds none of the workloads; lower --batch or --keys")
            result["engines"][name] = found
            keep(result)
        if job.records:  # graphs would hide the calls
            eager = settings[FOVEAL] | {"enforce_eager": True}
            result["calls"] = _run(job._replace(settings=eager, runs=1), folder, console)
            if not result["calls"]:
                raise ValueError("no call of this model can be replayed; drop --record")
            keep(result)
    return result
