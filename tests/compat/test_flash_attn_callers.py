"""What other libraries look for after `install`, and transformers' `flash_attention_2`."""

import importlib.util
import sys

import pytest
import torch
from support.machine import DEVICE, HAS_GPU
from support.plain_attention import on_each_backend

import foveal

pytestmark = pytest.mark.usefixtures("uninstalled")

PASSES = "_flash_attn_varlen_forward _flash_attn_varlen_backward"
IMPORTS = {
    "vLLM 0.36": {"": "flash_attn_varlen_func", ".ops.triton.rotary": "apply_rotary"},
    "SGLang 1.0": {"": "flash_attn_func flash_attn_varlen_func", ".flash_attn_interface": PASSES},
    "transformers 5.17 and 5.27": {
        "": "flash_attn_func flash_attn_varlen_func flash_attn_with_kvcache",
        ".bert_padding": "pad_input unpad_input",
    },
    "ring-flash-attn 0.1.8": {
        ".flash_attn_interface": f"_flash_attn_forward _flash_attn_backward {PASSES}"
    },
    "FlashAttention's tests": {
        ".flash_attn_interface": "_get_block_size_n",
        ".layers.rotary": "apply_rotary_emb",
    },
}


@pytest.mark.parametrize("caller", IMPORTS)
def test_a_caller_s_imports(caller):
    foveal.compat.install("flash_attn")
    for path, names in IMPORTS[caller].items():
        assert importlib.util.find_spec(f"flash_attn{path}") is not None
        module = importlib.import_module(f"flash_attn{path}")
        for name in names.split():
            assert getattr(module, name).__module__.startswith("foveal.compat.flash_attn.")


def test_flash_attention_4_is_absent():
    foveal.compat.install("flash_attn")
    assert importlib.util.find_spec("flash_attn.cute") is None


@pytest.mark.parametrize(
    ("library", "names"),
    [
        ("aiter", ["amd-aiter", "amd_aiter", "aiter"]),
        ("deep_gemm", ["deep_gemm", "deep-gemm"]),
        ("flash_attn", ["flash_attn", "Flash-Attn"]),
        ("flash_mla", ["flash_mla", "flash-mla"]),
    ],
)
def test_metadata(library, names, monkeypatch):
    package = importlib.import_module(f"foveal.compat.{library}")
    monkeypatch.setattr(package, "__version__", "9.8.7", raising=False)
    assert "9.8.7" not in [x.version for x in importlib.metadata.distributions(name=names[0])]
    for _ in range(2):
        foveal.compat.install(library)
    assert importlib.util.find_spec(library) is not None
    assert {importlib.metadata.version(name) for name in names} == {"9.8.7"}
    listed = [x for x in importlib.metadata.distributions() if x.version == "9.8.7"]
    assert [(x.name, x.read_text("top_level.txt")) for x in listed] == [(names[0], f"{library}\n")]
    assert not list(importlib.metadata.distributions(path=[]))


@pytest.fixture
def models(monkeypatch):
    """`tiny_models`, after an `install` that comes when transformers has already looked."""
    tiny_models = importlib.import_module("support.tiny_models")
    probes = sys.modules["transformers.utils.import_utils"]
    if not HAS_GPU:  # transformers refuses FlashAttention on a CPU, whoever provides it
        monkeypatch.setattr(probes, "is_torch_cuda_available", lambda: True)
    probes.is_flash_attn_2_available()
    foveal.compat.install("flash_attn")
    yield tiny_models
    for name in dir(probes):
        if name.startswith("is_flash_attn") and hasattr(getattr(probes, name), "cache_clear"):
            getattr(probes, name).cache_clear()


def on_flash_attn(models, name):
    eager = models.tiny(name)
    options = {"attn_implementation": "flash_attention_2", "dtype": torch.float16}
    model = models.transformers.AutoModelForCausalLM.from_config(eager.config, **options)
    model.load_state_dict(eager.state_dict())
    assert model.config._attn_implementation == "flash_attention_2"
    return model.to(DEVICE).eval()


@on_each_backend
@pytest.mark.parametrize("name", ["Llama", "Gemma2"])
@pytest.mark.parametrize("rows", [("xxxxxxxxx",) * 2, ("xxxxxxxxx", "...xxxxxx")], ids=str)
def test_a_model_matches_eager_attention(models, name, rows):
    eager, model, prompts = models.tiny(name), on_flash_attn(models, name), models.prompts(*rows)
    found, true = (models.in_steps(one, *prompts, [7, 8]) for one in (model, eager))
    assert models.worst_error(found, true) < 1e-2
    assert torch.equal(models.greedy(model, *prompts, 3), models.greedy(eager, *prompts, 3))


@on_each_backend
def test_a_model_trains_on_a_padded_batch(models):
    ids, mask = models.prompts("xxxxxxx", "xxxx...")
    grads = []
    for model in on_flash_attn(models, "Llama"), models.tiny("Llama"):
        model(ids, mask, labels=ids.masked_fill(mask == 0, -100)).loss.backward()
        grads.append(model.model.layers[0].self_attn.k_proj.weight.grad.flatten())
    assert models.worst_error(*grads) < 1e-2
