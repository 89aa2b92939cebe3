"""vLLM's DeepSeek V4 attention layers alone, since its other layers need compiled extensions.

`python -m support.vllm_v4_runs CASE`. vLLM builds the layers and their metadata, and writes the
caches. Random keys and selections stand for the projections, the compressor and the indexer.
"""

import contextlib
from unittest import mock

import torch
import transformers as hf
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    cleanup_dist_env_and_memory,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata

import foveal
from support import engine_runs
from support.machine import DEVICE, HAS_GPU

HEADS, WIDTH, WINDOW, TOP_K, PAGES = 8, 512, 128, 32, 24
KINDS = "sliding", "compressed_sparse", "heavily_compressed"
# Each request's keys and new tokens: a mixed step, decodes alone, and a chunk alone.
STEPS = [(300, 1), (2, 1), (390, 9), (5, 5)], [(257, 1), (129, 1)], [(260, 7)]


def engine_config(folder):
    hf.DeepseekV4Config(
        architectures=["DeepseekV4ForCausalLM"], vocab_size=64, hidden_size=128,
        num_hidden_layers=3, layer_types=[f"{x}_attention" for x in KINDS], q_lora_rank=128,
        num_attention_heads=HEADS, o_lora_rank=128, o_groups=2, index_topk=TOP_K,
        max_position_embeddings=512, dtype="bfloat16",
    ).save_pretrained(folder)  # fmt: skip
    return EngineArgs(
        folder, attention_backend="FOVEAL", skip_tokenizer_init=True, enforce_eager=True,
        max_model_len=512, max_num_seqs=4, max_num_batched_tokens=64, block_size=256,
        kernel_config=dict(enable_jit_warmup=False),
    ).create_engine_config()  # fmt: skip


class Cache:
    """A layer's cache of random keys, in pages that are shuffled and have gaps."""

    def __init__(self, owner, config, ratio):
        from vllm.models.deepseek_v4.common.ops import quantize_and_insert_k_cache

        self.spec = spec = owner.get_kv_cache_config(config).spec
        self.builder = owner.get_attn_backend().get_builder_cls()(
            spec, [owner.prefix], config, DEVICE
        )
        self.name, size = owner.prefix, spec.block_size // ratio
        self.table = torch.randperm(4 * 512 // spec.block_size, device=DEVICE).int().view(4, -1)
        pages = torch.zeros(self.table.numel(), spec.page_size_bytes + 576, device=DEVICE).byte()
        records = pages[:, : size * 584].unflatten(1, (size, 584))
        owner.bind_kv_cache(records[:, None])
        stored = foveal.Quantized(records, format="fp8_ds_v4")
        keys = torch.randn(len(pages) * size, WIDTH, device=DEVICE).bfloat16()
        slots = torch.arange(len(keys), device=DEVICE)
        foveal.append_kv(stored, keys, slots, backend="reference")
        before = foveal.dequantize(stored, backend="reference")
        quantize_and_insert_k_cache(keys[::61].contiguous(), pages, slots[::61].contiguous(), size)
        self.keys = foveal.dequantize(stored, backend="reference")
        assert torch.equal(self.keys, before), "vLLM writes other records than Foveal"
        self.keys = self.keys[self.table.long()].flatten(1, 2).double()  # by request and position

    def metadata(self, requests, positions):
        lengths, counts = torch.tensor(requests, dtype=torch.int32).T.contiguous()
        starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
        owners, size = torch.repeat_interleave(counts).to(DEVICE), self.spec.block_size
        step = CommonAttentionMetadata(
            query_start_loc=starts.to(DEVICE), query_start_loc_cpu=starts,
            seq_lens=lengths.to(DEVICE), seq_lens_cpu_upper_bound=lengths, num_reqs=len(requests),
            num_actual_tokens=len(positions), max_query_len=int(counts.max()),
            max_seq_len=int(lengths.max()), block_table_tensor=self.table[: len(requests)],
            slot_mapping=self.table[owners, positions // size] * size + positions % size,
            positions=positions,
        )  # fmt: skip
        return self.builder.build(0, step)


def step_error(layer, caches, config, requests):
    """The worst relative error of a head, against float64."""
    tokens = [(nth, p) for nth, (keys, new) in enumerate(requests) for p in range(keys - new, keys)]
    positions = torch.tensor([p for _, p in tokens], device=DEVICE)
    q = torch.randn(len(tokens), layer.padded_heads, WIDTH, device=DEVICE).bfloat16()
    out, expected = torch.full_like(q, torch.nan), []
    for row, (request, p) in enumerate(tokens):
        keys = caches[0].keys[request, max(0, p + 1 - WINDOW) : p + 1]
        if layer.compress_ratio > 1:
            entries = torch.randperm((p + 1) // layer.compress_ratio, device=DEVICE)[:TOP_K]
            layer.topk_indices_buffer[row].fill_(-1)[: len(entries)] = entries
            keys = torch.cat([keys, caches[1].keys[request, entries]])
        scores = q[row, :HEADS].double() @ keys.T * WIDTH**-0.5
        weights = torch.cat([scores, layer.attn_sink[:HEADS, None]], 1).softmax(1)
        expected.append(weights[:, :-1] @ keys)
    with set_forward_context({x.name: x.metadata(requests, positions) for x in caches}, config):
        layer.forward_mqa(q, None, positions, out)
    expected = torch.stack(expected)
    errors = (out[:, :HEADS] - expected).norm(dim=-1) / expected.norm(dim=-1)
    return errors.nan_to_num(1.0).max().item()


def on_cpu(stack):
    """The layers ask for a Hopper GPU as they are built."""
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    from support import vllm_on_cpu

    vllm_on_cpu.Worker  # noqa: B018  (which repairs the interpreter)
    stack.enter_context(mock.patch("torch.cuda.Event"))
    hopper = mock.Mock(return_value=DeviceCapability(9, 0))
    stack.enter_context(mock.patch.object(type(current_platform), "get_device_capability", hopper))


def run(folder, _, option=None):
    torch.manual_seed(0)
    config, errors = engine_config(folder), []
    with contextlib.ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(torch.no_grad())
        stack.callback(cleanup_dist_env_and_memory)
        init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
        initialize_model_parallel()
        if not HAS_GPU:
            on_cpu(stack)
        from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

        if option == "invariant":
            stack.enter_context(mock.patch("vllm.envs.VLLM_BATCH_INVARIANT", True, create=True))
        chosen = torch.zeros(64, TOP_K, dtype=torch.int32, device=DEVICE)
        with set_default_torch_dtype(torch.bfloat16), DEVICE:
            layers = torch.nn.ModuleList(
                DeepseekV4FlashMLAAttention(config, f"layers.{nth}.attn", chosen)
                for nth in range(len(KINDS))
            )
        for layer in layers:
            layer.attn_sink[:HEADS].normal_(3.0)
            q = torch.ones(64, layer.padded_heads, WIDTH, dtype=torch.bfloat16, device=DEVICE)
            with set_forward_context(None, config):  # vLLM's profile of its memory
                layer.forward_mqa(q, None, None, q)
            assert not q.any()
            owners = [(layer.swa_cache_layer, 1), (layer, layer.compress_ratio)]
            caches = [Cache(x, config, ratio) for x, ratio in owners[: 1 + (owners[1][1] > 1)]]
            errors.append(step_error(layer, caches, config, [(1, 1)]))  # vLLM's warm-up
            with engine_runs.serving():
                errors += [step_error(layer, caches, config, requests) for requests in STEPS]
    return max(errors)


if __name__ == "__main__":
    if not HAS_GPU:
        engine_runs.watch()
    engine_runs.main(run)
