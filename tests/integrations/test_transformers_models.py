"""Every kind of model gives eager attention's result, or a ValueError that names the cause."""

import ast
import inspect
from pathlib import Path

import pytest
import torch
from support.machine import DEVICE, HAS_GPU
from support.tiny_models import prompts, tiny, transformers, worst_error

from foveal.integrations.transformers import _attention

EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 8, "experts_implementation": "eager"}
SPARSE = {**EXPERTS, "n_routed_experts": 2, "num_key_value_heads": 4, "q_lora_rank": 32}
SERVED = {
    **{x: {} for x in ("BioGpt", "Cohere", "Granite", "GPTNeoX", "Olmo2", "Phi", "Phi3")},
    **{x: {"sliding_window": 4} for x in ("Mistral", "Starcoder2", "Cohere2", "Exaone4")},
    "Qwen3": {"head_dim": 16},
    "OPT": {"ffn_dim": 32},
    "StableLm": {},
}
ITS_OWN_MASK, ITS_OWN_CLASSES = "works on its attention mask itself", "_ATTENTION_CLASSES"
REFUSED = {
    "Mpt": ({}, ITS_OWN_MASK),
    "XGLM": ({"ffn_dim": 32}, ITS_OWN_MASK),
    "Doge": ({}, ITS_OWN_MASK),
    "TrOCR": ({"decoder_ffn_dim": 32}, ITS_OWN_MASK),
    "GlmMoeDsa": (SPARSE, f"{ITS_OWN_MASK}|indices is given"),
    "GPTNeo": ({"attention_types": [[["global"], 2]]}, ITS_OWN_CLASSES),
}
# What layers pass that is no parameter of the attention function, and is not refused.
READ = {"cu_seq_lens_q", "cu_seq_lens_k", "position_ids", "is_causal", "sliding_window", "sinks"}
WITHOUT_EFFECT = {"max_length_q", "max_length_k", "deterministic"}


@pytest.mark.skipif(HAS_GPU, reason="the CPU covers this, which would take more binaries")
@pytest.mark.parametrize("name", SERVED)
@torch.no_grad()
def test_a_model_gives_the_logits_of_eager_attention(name):
    ids, mask = prompts("x" * 9, "...xxxxxx", "xxxxx....")
    expected, found = (
        tiny(name, attention, **SERVED[name])(ids, attention_mask=mask).logits[mask.bool()]
        for attention in ("eager", "foveal")
    )
    assert worst_error(found, expected) < 1e-4


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_cause_and_a_remedy_that_works(name):
    (changes, cause), ids = REFUSED[name], prompts("x" * 9)[0]
    with pytest.raises(ValueError, match=rf'({cause}).*; use attn_implementation="eager"'):
        tiny(name, "foveal", **changes)(ids)
    assert tiny(name, **changes)(ids).logits.isfinite().all()


@pytest.mark.parametrize("name", ["DeepseekV32", "DeepseekV4"])
def test_a_sparse_deepseek_is_sent_to_its_conversion(name):
    with pytest.raises(ValueError, match="call convert_deepseek"):
        tiny(name, "foveal")(prompts("xxxx")[0])


def test_a_mask_may_be_asked_for_an_attribute():
    assert not hasattr(transformers.AttentionMaskInterface()["foveal"](1, 4, 4), "to")


def test_a_layer_that_is_not_training_drops_nothing():
    x = torch.randn(1, 2, 4, 64, device=DEVICE)
    found = _attention.attention(torch.nn.Identity().eval(), x, x, x, None, dropout=0.5)
    assert torch.equal(found[0], _attention.attention(None, x, x, x, None)[0])


def test_every_keyword_that_a_layer_passes_is_known():
    """It fails when a new transformers has a keyword that Foveal must read or refuse."""
    passed = set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for rest in path.read_bytes().split(b"= attention_interface(")[1:]:
            passed |= {keyword.arg for keyword in call_that_starts(rest).keywords} - {None}
    known = {*inspect.signature(_attention.attention).parameters, *_attention._REFUSED}
    assert {"softcap", "indices"} < passed <= known | READ | WITHOUT_EFFECT


def call_that_starts(source):
    """From just after its opening parenthesis. Parsing whole files would take ten times as long."""
    end = source.index(b")")
    while source.count(b"(", 0, end) > source.count(b")", 0, end):
        end = source.index(b")", end + 1)
    return ast.parse(b"f(" + source[: end + 1], mode="eval").body
