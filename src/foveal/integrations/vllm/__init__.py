"""Foveal as vLLM's `--attention-backend FOVEAL`. vLLM calls `register` through an entry point.

That happens in every vLLM process, so the back ends themselves are imported only when asked for.
"""

import functools
from enum import Enum
from typing import Any

import torch

from foveal.integrations._engines import is_tested

_DRAFTS = "draft_model", "eagle_head", "dflash_head", "dspark_head"
_BACKENDS = {
    "FOVEAL": f"{__name__}.ModelsBackend",
    "FOVEAL_GQA": f"{__name__}._gqa.Backend",
    "FOVEAL_MLA": f"{__name__}._mla.Backend",
    "FOVEAL_MLA_SPARSE": f"{__name__}._sparse.Backend",
}
_V4 = "vllm.models.deepseek_v4."
WITHOUT_FLAG = "leave out --attention-backend for this model"
INT4_DTYPE = "int4_per_token_head"  # the --kv-cache-dtype under which a cache is in "int4"
CALIBRATION = "foveal_calibration"  # the key in --additional-config


def name_for(is_mla: bool, is_sparse: bool) -> str:
    return "FOVEAL_GQA" if not is_mla else "FOVEAL_MLA_SPARSE" if is_sparse else "FOVEAL_MLA"


def builds_draft() -> bool:
    from vllm.compilation.backends import model_tag

    return model_tag in _DRAFTS


def calibration_path(engine: Any) -> Any:
    """The file for the model that is being built, or None. A draft has none."""
    options = getattr(engine, "additional_config", None)
    return options.get(CALIBRATION) if isinstance(options, dict) and not builds_draft() else None


@functools.cache
def register() -> None:
    """Add Foveal's names to vLLM's lists of back ends."""
    if not is_tested("vllm", "0.36"):
        return
    from vllm.v1.attention.backends.mla.prefill import registry as prefills
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    for name, path in _BACKENDS.items():
        register_backend(name, path)
        _pickle_by_name(AttentionBackendEnum[name])
    prefills.register_mla_prefill_backend("FOVEAL", f"{__name__}._mla.Prefill")
    _pickle_by_name(prefills.MLAPrefillBackendEnum["FOVEAL"])
    torch.nn.modules.module.register_module_module_registration_hook(_meet_layer)


def _pickle_by_name(member: Any) -> None:
    """A spawned engine unpickles its configuration before it loads plugins."""
    member.__reduce_ex__ = lambda protocol: (_member, (type(member), member.name))


def _member(enum: type[Enum], name: str) -> Enum:
    register()
    return enum[name]


def __getattr__(name: str) -> type:
    """`FOVEAL` stands for the back end that fits the model, since one class cannot serve all."""
    if name != "ModelsBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm.config import get_current_vllm_config_or_none
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    config = get_current_vllm_config_or_none()
    model = getattr(config, "model_config", None)
    if builds_draft():  # a draft may be built under the main model's configuration
        model = config.speculative_config.draft_model_config
    is_mla = model is not None and model.use_mla
    return AttentionBackendEnum[name_for(is_mla, _is_sparse(model))].get_class()


def _is_sparse(model: Any) -> bool:
    return model is not None and hasattr(model.hf_text_config, "index_topk")


def _meet_layer(parent: torch.nn.Module, name: str, layer: Any) -> None:
    """Adopt a sparse model's layer. Refuse one whose back end is fixed, whatever the flag says."""
    if not hasattr(type(layer), "get_attn_backend"):
        return
    from vllm.config import get_current_vllm_config_or_none

    engine = get_current_vllm_config_or_none()
    config = getattr(engine, "attention_config", None)
    is_foveal = config and config.backend is not None and config.backend.name in _BACKENDS
    if (path := calibration_path(engine)) is not None:
        if not (is_foveal and engine.cache_config.cache_dtype == INT4_DTYPE):
            raise ValueError(
                f"{CALIBRATION} is {path}, but it is for Foveal's int4 cache; pass"
                f" --attention-backend FOVEAL --kv-cache-dtype {INT4_DTYPE}, or leave it out"
            )
    if config is None or not is_foveal:
        return
    if type(parent).__module__.startswith(_V4) or type(layer).__module__.startswith(_V4):
        from foveal.integrations.vllm import _compressed

        if _compressed.adopt(parent, layer, engine):
            return
    if _is_sparse(engine.model_config):
        from foveal.integrations.vllm._sparse import adopt

        adopt(parent, name, layer)
    backend = layer.get_attn_backend()
    wanted = {*_BACKENDS, *(x.name for x in config.backend_per_kind.values())}
    if not backend.is_ssm() and backend.get_name() not in wanted:
        raise ValueError(
            f"--attention-backend is {config.backend.name}, but {type(parent).__name__}.{name}"
            f" always uses {backend.get_name()}; {WITHOUT_FLAG}"
        )
