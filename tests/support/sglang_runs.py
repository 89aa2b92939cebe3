"""Small random models in SGLang, beside transformers: `python -m support.sglang_runs CASE`"""

import json
import os

import sglang

from support import engine_runs
from support.machine import DEVICE

CHUNK = 64
OPTIONS = {
    "fp8": dict(kv_cache_dtype="fp8_e4m3"),
    "e5m2": dict(kv_cache_dtype="fp8_e5m2"),
    "pages": dict(page_size=16),
    "rollouts": dict(max_running_requests=8),
}
ENVIRONMENTS = {
    # Short prefixes are absorbed, longer ones expanded whole, and the longest chunk by chunk.
    "deepseek": {
        "SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "60",
        "SGLANG_MAX_KV_CHUNK_CAPACITY": "130",
    },
}


def answers(engine, prompts):
    sampling = dict(temperature=0, max_new_tokens=engine_runs.NEW_TOKENS, ignore_eos=True)
    results = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)
    for prompt, result in zip(prompts, results, strict=True):
        found, new, _ = zip(*result["meta_info"]["output_token_logprobs"], strict=True)
        yield prompt, new, found


def run(folder, name, *options):
    model = engine_runs.saved_model(name, folder)
    os.environ.update(ENVIRONMENTS.get(name, {}))
    settings = dict(
        model_path=folder, device=DEVICE.type, attention_backend="foveal", skip_tokenizer_init=True,
        context_length=384, max_running_requests=4, max_total_tokens=4096, host="127.0.0.1",
        chunked_prefill_size=CHUNK, enable_mixed_chunk=True,
    )  # fmt: skip
    if name == "mimo":  # SGLang takes no RoPE by layer kind, and its window has one more key
        changes = {"rope_parameters": None, "sliding_window_size": engine_runs.WINDOW - 1}
        settings["json_model_override_args"] = json.dumps(changes)
    for option in options:
        settings |= OPTIONS[option]
    batches = engine_runs.prompts(CHUNK), *engine_runs.rollouts() * ("rollouts" in options)
    with sglang.Engine(**settings) as engine:
        return max(engine_runs.generation_error(model, answers(engine, x)) for x in batches)


if __name__ == "__main__":
    engine_runs.main(run)
