"""Small random models in a real vLLM, beside transformers. `python -m support.vllm_runs CASE...`"""

import contextlib
from functools import partial
from unittest import mock

import torch
import transformers as hf
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from foveal.formats import int4
from foveal.integrations.calibration import Calibration, save_calibration
from foveal.integrations.transformers import _calibrate
from support import engine_runs, vllm_masks
from support.machine import DEVICE, HAS_GPU

OPTIONS = {
    "fp8": dict(kv_cache_dtype="fp8"),
    "int4": dict(kv_cache_dtype="int4_per_token_head"),
    "longer": dict(max_model_len=512),
    "connector": dict(kv_transfer_config=dict(kv_connector="ExampleConnector", kv_role="kv_both")),
    "tp": dict(tensor_parallel_size=2, distributed_executor_backend="mp"),
    "e5m2": dict(kv_cache_dtype="fp8_e5m2"),
    # vLLM cannot gather an FP8 latent cache on the CPU, and these chunks are all absorbed.
    "short": dict(max_num_batched_tokens=96),
    "drafts": dict(disable_log_stats=False, speculative_config=dict(
        method="ngram", num_speculative_tokens=3, prompt_lookup_min=1, prompt_lookup_max=2
    )),
    "dcp": dict(
        tensor_parallel_size=2, decode_context_parallel_size=2, distributed_executor_backend="mp",
        max_num_batched_tokens=24,  # vLLM's merge of the ranks is interpreted, token by token
    ),
    "fp8records": dict(kv_cache_dtype="fp8_ds_mla"),
    "eager": dict(enforce_eager=True, compilation_config=None),
    "inductor": dict(compilation_config=None),  # vLLM's default
    "rollouts": dict(max_num_seqs=8),
    "gqa": dict(attention_backend="FOVEAL_GQA"),
    "logits": dict(attention_config=dict(indexer_logits_dtype="bfloat16")),
    "mla": dict(attention_backend="FOVEAL_MLA"),
}  # fmt: skip


def fused_fp8_output():
    """As after vLLM's fusion, layers write FP8 in a scale. Here that is then undone."""
    from foveal.integrations.vllm._gqa import Impl

    forward, scale = Impl.forward, torch.tensor(0.02, device=DEVICE)

    def through_fp8(*args, output, **keywords):
        codes = torch.zeros_like(output, dtype=torch.float8_e4m3fn)
        forward(*args, **keywords | {"output": codes, "output_scale": scale})
        return output.copy_(codes.float() * scale)

    return mock.patch.object(Impl, "forward", through_fp8)


PATCHES = {
    "fp8out": fused_fp8_output,
    "spans": vllm_masks.with_spans,
    "flags": vllm_masks.with_causal_flags,
    "invariant": lambda: mock.patch("vllm.envs.VLLM_BATCH_INVARIANT", True, create=True),
    # As some models do, the layers take a back end of their own.
    "fixed": lambda: mock.patch(
        "vllm.model_executor.layers.attention.attention.get_attn_backend",
        return_value=AttentionBackendEnum.TRITON_ATTN.get_class(),
    ),
}


def calibrated(model, folder, option):
    """Returns a calibration's layers, and vLLM's settings for it. A "foreign" one is another's."""
    windows = torch.tensor(engine_runs.prompts(160)[0], device=DEVICE).view(2, -1)
    layers, path = _calibrate.find_calibration(model, windows, [0, 200]), f"{folder}/calibration"
    config = engine_runs.MODELS["gemma"]() if option == "foreign" else model.config
    save_calibration(Calibration(layers, 384, folder), path, config)
    return layers, {"additional_config": {"foveal_calibration": path}}


def as_int4(layers, layer, q, k, v):
    """It calls no op, whose binaries would count as the engine's."""
    for x, calibration in (k, layers.get(layer)), (v, None):
        stored = int4.INT4.encode(int4.calibrated(x, calibration).contiguous(), None, None)
        yield int4.restored(int4.INT4.decode(*stored).float(), calibration)


def assert_int4_pages(llm, model, settings):
    """A token takes 4 bits a value and two scales, on each rank."""
    config, cache = model.config, llm.llm_engine.vllm_config.cache_config
    heads = max(config.num_key_value_heads // settings.get("tensor_parallel_size", 1), 1)
    page = settings["block_size"] * heads * (config.head_dim + 4)
    layers = 1 if hasattr(config, "layer_types") else config.num_hidden_layers  # kinds share pages
    assert cache.num_gpu_blocks == settings["kv_cache_memory_bytes"] // (layers * page)


def answers(llm, prompts, allowed=None):
    sampling = SamplingParams(
        temperature=0, max_tokens=engine_runs.NEW_TOKENS, ignore_eos=True, detokenize=False,
        logprobs=0, allowed_token_ids=allowed,
    )  # fmt: skip
    requests = [x if isinstance(x, dict) else {"prompt_token_ids": x} for x in prompts]
    for result in llm.generate(requests, sampling, use_tqdm=False):
        new = result.outputs[0]
        found = [x[token].logprob for token, x in zip(new.token_ids, new.logprobs, strict=True)]
        yield result.prompt_token_ids, new.token_ids, found


def plain_error(model, llm, prompts):
    return engine_runs.generation_error(model, answers(llm, prompts))


def error_with_drafts(model, llm, prompts):
    """Only two tokens may follow, and the prompts have all their pairs, so n-grams often match."""
    prompts = [x + [10, 10, 11, 11, 10, 11, 10, 10] for x in prompts]
    error = engine_runs.generation_error(model, answers(llm, prompts, [10, 11]))
    counts = {x.name: getattr(x, "value", 0) for x in llm.get_metrics()}
    accepted, drafted = (counts[f"vllm:spec_decode_num_{x}_tokens"] for x in ("accepted", "draft"))
    assert 0 < accepted < drafted
    return error


def embedding_error(model, llm, prompts):
    """The worst relative error of a prompt's first hidden state."""
    results, errors = llm.embed([{"prompt_token_ids": x} for x in prompts], use_tqdm=False), []
    for x, result in zip(prompts, results, strict=True):
        expected = model(torch.tensor([x], device=DEVICE)).last_hidden_state[0, 0].cpu()
        errors.append((expected / expected.norm() - torch.tensor(result.outputs.embedding)).norm())
    return max(errors).item()


def run(folder, name, *options):
    model = engine_runs.saved_model(name, folder)
    settings = dict(
        attention_backend="FOVEAL", skip_tokenizer_init=True, max_model_len=384, max_num_seqs=4,
        max_num_batched_tokens=384 if name == "bert" else 160, block_size=16,
        enforce_eager=not HAS_GPU, kv_cache_memory_bytes=2**25, gpu_memory_utilization=0.05,
        kernel_config=dict(enable_jit_warmup=False, enable_flashinfer_autotune=False),
    )  # fmt: skip
    if HAS_GPU:  # the fullest graphs that the back end allows, without Inductor
        settings["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL"}
    if name == "bert":  # vLLM wants a tokenizer for embeddings, even of token ids
        hf.BertTokenizer().save_pretrained(folder)
        settings["skip_tokenizer_init"] = False
    if name == "gemma3":
        vllm_masks.rename_vision_weights(folder)
        processor = vllm_masks.save_processor(folder)
        settings |= dict(skip_tokenizer_init=False, limit_mm_per_prompt={"image": 2})
    if name == "sparse" and not HAS_GPU:  # the GPU's model class, with its kernels interpreted
        model_class = "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM"
        settings["model_class_overrides"] = {"DeepseekV32ForCausalLM": model_class}
        settings["max_num_batched_tokens"] = 24
    with contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        batches = []  # held, so that a graph's words keep what its last replay found
        stack.enter_context(engine_runs.watch_prefixes(batches.append))
        stack.callback(lambda: [engine_runs.print_groups(x) for x in batches])
        layers = {}
        for option in options:
            if option in PATCHES:
                stack.enter_context(PATCHES[option]())
            elif option in ("calibrated", "foreign"):
                layers, more = calibrated(model, folder, option)
                settings |= more
            else:
                settings |= OPTIONS[option]
        llm = LLM(folder, **settings)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        stack.enter_context(engine_runs.serving())
        if "int4" in options:  # transformers rounds its keys and values too
            assert_int4_pages(llm, model, settings)
            stack.enter_context(_calibrate.hooked(model, partial(as_int4, layers)))
        if name == "bert":
            return embedding_error(model, llm, engine_runs.prompts(45))
        if name == "gemma3":
            text = list(range(10, 60))  # so that no answer has an image's token
            return vllm_masks.image_error(model, processor, lambda x: answers(llm, x, text))
        for option in {"spans", "flags"} & {*options}:
            masked, found = (
                vllm_masks.masked(model, option),
                answers(llm, vllm_masks.short_prompts()),
            )
            return max(engine_runs.generation_error(masked, [x]) for x in found)
        error = error_with_drafts if "drafts" in options else plain_error
        errors = [error(model, llm, engine_runs.prompts(settings["max_num_batched_tokens"]))]
        if "rollouts" in options:
            errors += [error(model, llm, prompts) for prompts in engine_runs.rollouts()]
        return max(errors)


if __name__ == "__main__":
    if not HAS_GPU:
        engine_runs.watch()
    engine_runs.main(run)
