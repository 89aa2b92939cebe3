"""Small random models in a real vLLM, beside transformers. `python -m support.vllm_runs CASE...`

It prints a line of JSON for each case. One process runs several, because vLLM is slow to import.
"""

import contextlib
import json
import random
import sys
import tempfile
from unittest import mock

import torch
import transformers as hf
import triton
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from foveal.runtime import op, probe, warm_up
from support.binaries import TARGETS
from support.machine import DEVICE, HAS_GPU

VOCABULARY, NEW_TOKENS = 512, 5
SMALL = dict(
    vocab_size=VOCABULARY, hidden_size=128, intermediate_size=256, num_hidden_layers=2,
    max_position_embeddings=512, initializer_range=0.1, num_attention_heads=4,
)  # fmt: skip
MODELS = {
    "llama": lambda: hf.LlamaConfig(**SMALL, num_key_value_heads=1, head_dim=64),
    "gemma": lambda: hf.Gemma2Config(
        **SMALL, num_key_value_heads=2, head_dim=128, sliding_window=24,
        attn_logit_softcapping=2.0, query_pre_attn_scalar=64,
    ),
    "bloom": lambda: hf.BloomConfig(
        vocab_size=VOCABULARY, hidden_size=128, n_layer=2, n_head=4, initializer_range=0.1
    ),
    "deepseek": lambda: hf.DeepseekV3Config(
        **SMALL, num_key_value_heads=4, q_lora_rank=64, first_k_dense_replace=2,
        scoring_func="sigmoid", topk_method="noaux_tc",
    ),
    "bert": lambda: hf.BertConfig(**SMALL),
    "wide": lambda: hf.LlamaConfig(**SMALL, head_dim=320),
}  # fmt: skip
OPTIONS = {
    "fp8": dict(kv_cache_dtype="fp8"),
    "e5m2": dict(kv_cache_dtype="fp8_e5m2"),
    # vLLM cannot gather an FP8 latent cache on the CPU, and these chunks are all absorbed.
    "short": dict(max_num_batched_tokens=96),
    "drafts": dict(speculative_config=dict(
        method="ngram", num_speculative_tokens=3, prompt_lookup_min=1, prompt_lookup_max=2
    )),
    "dcp": dict(
        tensor_parallel_size=2, decode_context_parallel_size=2, distributed_executor_backend="mp",
        max_num_batched_tokens=24,  # vLLM's merge of the ranks is interpreted, token by token
    ),
    "gqa": dict(attention_backend="FOVEAL_GQA"),
}  # fmt: skip
PATCHES = {
    "invariant": lambda: mock.patch("vllm.envs.VLLM_BATCH_INVARIANT", True, create=True),
    # As some models do, the layers take a back end of their own.
    "fixed": lambda: mock.patch(
        "vllm.model_executor.layers.attention.attention.get_attn_backend",
        return_value=AttentionBackendEnum.TRITON_ATTN.get_class(),
    ),
}


def prompts(llm):
    """Long ones come in chunks, beside decodes, and some find their prefix in the cache."""
    draw = random.Random(0)

    def tokens(count):
        return [draw.randrange(10, 60) for _ in range(count)]

    shared = tokens(40)
    sizes = ([], 330), ([], 1), (shared, 7), ([], 150), (shared, 140), ([], 19)
    longest = 2 * llm.llm_engine.vllm_config.scheduler_config.max_num_batched_tokens + 10
    return [(prefix + tokens(count))[:longest] for prefix, count in sizes]


@contextlib.contextmanager
def watched():
    """Notes the binaries that an H100 would load in a warm-up, and those that each call needs."""
    warm, needed, target, call = set(), set(), TARGETS["sm_90"], op.Op.__call__

    def noted(self, record, backend=None, is_new=False):
        if not op.is_intercepting():
            values = self.schema.flatten(record)
            request = probe.Request(self, self.schema.unflatten(probe._on_meta(values)), backend)
            needed.update(request.choice(target).variants)
        return call(self, record, backend, is_new)

    with (
        mock.patch("foveal.integrations.vllm._common._warm", set()),
        mock.patch.object(op.Op, "__call__", noted),
        # Its own hash is of the source, which Triton cannot follow into interpreted functions.
        mock.patch.object(triton.JITFunction, "__hash__", object.__hash__),
        mock.patch.object(warm_up, "target_of", lambda device: target),
        mock.patch.object(warm_up, "fill_disk_cache"),
        mock.patch.object(warm_up, "_load", lambda variants, _: warm.update(variants)),
    ):
        yield warm, needed


def generation_error(llm, model):
    """The mean error of the log-probabilities of the tokens that vLLM chose."""
    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False, logprobs=0
    )
    errors = []
    for result in llm.generate(
        [{"prompt_token_ids": x} for x in prompts(llm)], sampling, use_tqdm=False
    ):
        new = result.outputs[0]
        tokens = torch.tensor([[*result.prompt_token_ids, *new.token_ids]], device=DEVICE)
        expected = model(tokens).logits[0, -NEW_TOKENS - 1 : -1].log_softmax(-1)
        for row, token, found in zip(expected, new.token_ids, new.logprobs, strict=True):
            errors.append(abs(row[token].item() - found[token].logprob))
    return sum(errors) / len(errors)


def embedding_error(llm, model):
    """The worst relative error of a prompt's first hidden state."""
    some, errors = [x[:100] for x in prompts(llm)], []
    for x, found in zip(
        some, llm.embed([{"prompt_token_ids": x} for x in some], use_tqdm=False), strict=True
    ):
        expected = model(torch.tensor([x], device=DEVICE)).last_hidden_state[0, 0].cpu()
        errors.append(
            (expected / expected.norm() - torch.tensor(found.outputs.embedding)).norm().item()
        )
    return max(errors)


def run(case, folder):
    name, *options = case.split("-")
    torch.manual_seed(0)
    auto = hf.AutoModel if name == "bert" else hf.AutoModelForCausalLM
    auto.from_config(MODELS[name](), dtype=torch.bfloat16).save_pretrained(folder)
    settings = dict(
        attention_backend="FOVEAL", skip_tokenizer_init=True, max_model_len=384, max_num_seqs=4,
        max_num_batched_tokens=384 if name == "bert" else 160, block_size=16,
        enforce_eager=not HAS_GPU, kv_cache_memory_bytes=2**25, gpu_memory_utilization=0.05,
        kernel_config=dict(enable_jit_warmup=False, enable_flashinfer_autotune=False),
    )  # fmt: skip
    if name == "bert":  # vLLM wants a tokenizer for embeddings, even of token ids
        hf.BertTokenizer().save_pretrained(folder)
        settings["skip_tokenizer_init"] = False
    with contextlib.ExitStack() as stack:
        for option in options:
            if option in PATCHES:
                stack.enter_context(PATCHES[option]())
            else:
                settings |= OPTIONS[option]
        warm, needed = (set(), set()) if HAS_GPU else stack.enter_context(watched())
        llm = LLM(folder, **settings)
        model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        with torch.no_grad():
            error = (embedding_error if name == "bert" else generation_error)(llm, model.to(DEVICE))
    llm.llm_engine.engine_core.shutdown()
    kernels = sorted({x.kernel.__name__ for x in needed})
    return {
        "error": error,
        "kernels": kernels,
        "cold": sorted(x.kernel.__name__ for x in needed - warm),
    }


if __name__ == "__main__":
    for case in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = run(case, folder)
            except ValueError as error:
                result = {"refusal": str(error)}
        print("\nRESULT", json.dumps({case: result}), flush=True)
        cleanup_dist_env_and_memory()
