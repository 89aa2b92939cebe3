"""What the runs of vLLM and SGLang share: small random models, prompts, and a watch on warm-ups."""

import contextlib
import functools
import json
import random
import sys
import tempfile
from unittest import mock

import torch
import transformers as hf
import triton

import foveal
from foveal.backends.common import two_passes
from foveal.ops.prefixes import GROUPS, word_parts
from foveal.runtime import launch, op, probe, warm_up
from support.binaries import TARGETS
from support.machine import DEVICE, HAS_GPU
from support.weights import enliven

VOCABULARY, NEW_TOKENS, SAMPLES = 512, 5, 6
WINDOW, IMAGE_SIZE, IMAGE_TOKENS, IMAGE_IDS = 24, 32, 16, {"boi": 3, "eoi": 4, "image": 5}
LAYERS = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=WINDOW)
SMALL = dict(
    vocab_size=VOCABULARY, hidden_size=128, intermediate_size=256, num_hidden_layers=2,
    max_position_embeddings=512, initializer_range=0.1, num_attention_heads=4,
)  # fmt: skip
MODELS = {
    "llama": lambda: hf.LlamaConfig(**SMALL, num_key_value_heads=1, head_dim=64),
    "gemma": lambda: hf.Gemma2Config(
        **SMALL, num_key_value_heads=2, head_dim=128, sliding_window=24,
        attn_logit_softcapping=2.0, query_pre_attn_scalar=64, hidden_act="gelu_pytorch_tanh",
        final_logit_softcapping=None,
    ),
    "gemma3": lambda: hf.Gemma3Config(
        text_config=SMALL | LAYERS | dict(num_key_value_heads=2),
        vision_config=dict(
            hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=1,
            image_size=IMAGE_SIZE, patch_size=8, vision_use_head=False,
        ),
        mm_tokens_per_image=IMAGE_TOKENS, **{f"{k}_token_index": x for k, x in IMAGE_IDS.items()},
    ),
    # Heads of 256 in the window, and of 512 in the global layer.
    "gemma4": lambda: hf.Gemma4TextConfig(
        **SMALL, **LAYERS, num_key_value_heads=2, hidden_size_per_layer_input=0,
        use_bidirectional_attention="vision",
    ),
    # Keys of 192 and values of 128. The engines read the checkpoint's own names for the settings.
    "mimo": lambda: hf.MiMoV2FlashConfig(
        **SMALL, **LAYERS, num_key_value_heads=1, mlp_layer_types=["dense"] * 2,
        hybrid_layer_pattern=[1, 0], moe_layer_freq=[0, 0], sliding_window_size=WINDOW,
        swa_num_attention_heads=4, swa_num_key_value_heads=2, swa_head_dim=192, swa_v_head_dim=128,
        add_swa_attention_sink_bias=True, layernorm_epsilon=1e-5, rope_theta=5e6,
        swa_rope_theta=1e4, partial_rotary_factor=0.334,
    ),
    "bloom": lambda: hf.BloomConfig(
        vocab_size=VOCABULARY, hidden_size=128, n_layer=2, n_head=4, initializer_range=0.1
    ),
    "deepseek": lambda: hf.DeepseekV3Config(
        **SMALL, num_key_value_heads=4, q_lora_rank=64, first_k_dense_replace=2, moe_layer_freq=1,
        scoring_func="sigmoid", topk_method="noaux_tc", rope_parameters=dict(
            rope_type="yarn", rope_theta=10000.0, factor=2.0, original_max_position_embeddings=256,
            mscale=1.0, mscale_all_dim=1.0, beta_fast=32.0, beta_slow=1.0,
        ),
    ),
    # Some prompts are longer than its top-k. On a GPU, others take vLLM's dense prefill.
    "sparse": lambda: hf.DeepseekV32Config(
        **SMALL, num_key_value_heads=4, q_lora_rank=64, first_k_dense_replace=2, moe_layer_freq=1,
        scoring_func="sigmoid", topk_method="noaux_tc", index_topk=192 if HAS_GPU else 32,
        index_n_heads=32 if HAS_GPU else 4,
    ),
    "oss": lambda: hf.GptOssConfig(
        **SMALL, num_key_value_heads=2, sliding_window=24, num_local_experts=4
    ),
    "bert": lambda: hf.BertConfig(**SMALL),
    "heads512": lambda: hf.LlamaConfig(**SMALL, num_key_value_heads=1, head_dim=512),
    "wide": lambda: hf.LlamaConfig(**SMALL, head_dim=320),
}  # fmt: skip


def saved_model(name, folder):
    """Saves a model in bfloat16, and returns it in float32 with eager attention."""
    torch.manual_seed(0)
    auto = hf.AutoModel if name == "bert" else hf.AutoModelForCausalLM
    model = auto.from_config(MODELS[name](), dtype=torch.bfloat16)
    enliven(model)
    model.save_pretrained(folder)
    # transformers 5.27 adds a key to MiMo's sliding_window_size, and vLLM does not.
    same = {"sliding_window": WINDOW} if name == "mimo" else {}
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **same)
    return model.to(DEVICE).requires_grad_(False)


def prompts(chunk):
    """Long ones come in chunks, beside decodes, and some find their prefix in the cache."""
    draw = random.Random(0)

    def tokens(count):
        return [draw.randrange(10, 60) for _ in range(count)]

    shared = tokens(40)
    sizes = ([], 330), ([], 1), (shared, 7), ([], 150), (shared, 140), ([], 19)
    return [(prefix + tokens(count))[: 2 * chunk + 10] for prefix, count in sizes]


def rollouts():
    """A prompt for the prefix cache, and others that go on from it."""
    draw = random.Random(1)
    stem = [draw.randrange(10, 60) for _ in range(272)]
    return [stem], [[*stem, 10 + nth] for nth in range(SAMPLES)]


def print_groups(batch):
    """Prints the requests that share the first 256 keys. A graph that never ran has any words."""
    header, groups, own, _ = word_parts(batch._prefixes.cpu(), batch._indices.size)
    if header[GROUPS] == 1 and groups[0, 3:].tolist() == [0, 256]:
        print("\nSHARING", (own[:, 0] == 256).sum().item(), flush=True)


def watch_prefixes(note):
    """From now on the least saving pays. `note` gets each batch with prefixes that is attended."""
    two_passes.LEAST_SAVED_BYTES = 1

    def noted(attend, *arguments, **keywords):
        if (batch := arguments[-1])._prefixes is not None and not batch._prefixes.is_meta:
            note(batch)
        return attend(*arguments, **keywords)

    ops = foveal.paged_attention, foveal.mla_decode
    return mock.patch.multiple(foveal, **{x.__name__: functools.partial(noted, x) for x in ops})


def generation_error(model, answers):
    """The mean error of the log-probabilities in (prompt, new tokens, log-probabilities)."""
    errors = []
    for prompt, new, found in answers:
        logits = model(torch.tensor([[*prompt, *new]], device=DEVICE)).logits[0]
        expected = logits[-NEW_TOKENS - 1 : -1].log_softmax(-1)
        errors += [
            abs(x[token].item() - y) for x, token, y in zip(expected, new, found, strict=True)
        ]
    return sum(errors) / len(errors)


def watch():
    """From now on, print the binaries that calls would need on an H100, and that warm-ups load."""
    seen, target, call = set(), TARGETS["sm_90"], op.Op.__call__

    def note(state, variants):
        for x in variants:
            if (line := f"BINARY {state} {x.kernel.__name__}:{hash(x)}") not in seen:
                print(f"\n{line}", flush=True)
                seen.add(line)

    def noted(self, record, backend=None, is_new=False):
        if not op.is_intercepting():
            values = probe._on_meta(self.schema.flatten(record))
            request = probe.Request(self, self.schema.unflatten(values), backend)
            note("needed", request.choice(target).variants)
        return call(self, record, backend, is_new)

    op.Op.__call__ = noted
    # Its own hash is of the source, which Triton cannot follow into interpreted functions.
    triton.JITFunction.__hash__ = object.__hash__
    warm_up.target_of = lambda device: target
    warm_up.fill_disk_cache = lambda *_: None
    warm_up._load = lambda variants, _: note("loaded", variants)


@contextlib.contextmanager
def serving():
    """Print each binary that is built or loaded from now on as needed. A CPU has none."""
    original = launch._compile

    def noted(kernel, *others, **keywords):
        print(f"\nBINARY needed {kernel.__name__}", flush=True)
        return original(kernel, *others, **keywords)

    with mock.patch.object(launch, "_compile", noted):
        yield


def main(run):
    """Prints a line of JSON for each case. One process runs several, since imports are slow."""
    for case in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = {"error": run(folder, *case.split("-"))}
            except ValueError as error:
                result = {"refusal": str(error)}
        print("\nRESULT", json.dumps({case: result}), flush=True)
