"""The file that `foveal calibrate` writes: each layer's key means and channel factors, for int4.

It is a safetensors file, whose metadata names the model that it is for. docs/guide/four-bit.md has
the fields. This module needs transformers, or an engine that brings it.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
import transformers

from foveal.formats.int4 import check_calibration_values

__all__ = ["Calibration", "load_calibration"]

VERSION = "1"
_VERSION_KEY, _PREFIX = "foveal_calibration", "layers."
_SIZES = "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads"
_ROPE = "rope_type", "rope_theta", "factor"
_WEIGHTS = "weights of "
_FIRST_ATTENTION = re.compile(r"(?!.*(?:vision|visual|audio))\D*\.(0\..*att.*)")
_AGAIN = "make one for this model with `foveal calibrate`"


@dataclass(frozen=True)
class Calibration:
    """A model's calibration.

    Attributes:
        layers: For each layer's index, the `calibration` of its keys' `Quantized`, on the CPU.
        context: The positions that it covers. RoPE turns the means, so past these it does harm.
        model: The name or the folder that it was made from.
    """

    layers: dict[int, torch.Tensor]
    context: int
    model: str


def _rope_settings(parameters: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Some models have a group of them for each kind of layer."""
    for name, value in parameters.items() if isinstance(parameters, Mapping) else ():
        if name in _ROPE:
            yield path + name, value
        yield from _rope_settings(value, f"{path}{name}.")


def _settings(config: Any) -> dict[str, Any]:
    config = config.get_text_config()
    sizes = {name: getattr(config, name, None) for name in _SIZES}
    return sizes | dict(_rope_settings(getattr(config, "rope_parameters", None)))


def _checkpoint(model: str, revision: str | None) -> list[Path]:
    """The model's safetensors files that are on this machine."""
    if os.path.isdir(model):
        return sorted(Path(model).glob("*.safetensors"))
    try:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError:  # not a name on the hub
        return []
    return _checkpoint(os.path.dirname(config), None) if isinstance(config, str) else []


def _digests(files: list[Path]) -> dict[str, str]:
    """A hash of the first rows of each attention matrix in layer 0, by its name from there on.

    They tell a model from its fine-tunes, whose settings are the same.
    """
    found = {}
    for path in files:
        with safetensors.safe_open(path, "pt") as file:
            for name in sorted(file.keys()):
                match = _FIRST_ATTENTION.fullmatch(name)
                if match and len((matrix := file.get_slice(name)).get_shape()) == 2:
                    rows = matrix[:8].float().contiguous().numpy()
                    found[_WEIGHTS + match[1]] = hashlib.sha256(rows.tobytes()).hexdigest()[:16]
    return found


def check_replaceable(path: Path, model: str) -> None:
    """Raise if there is a file at `path` other than an earlier calibration of this model."""
    with contextlib.suppress(ValueError):
        if not path.exists() or _read(path)[0].model == model:
            return
    raise ValueError(f"{path} exists, and is no calibration of {model}; pass another --out")


def save_calibration(calibration: Calibration, path: str | os.PathLike[str], config: Any) -> None:
    identity = _settings(config) | _digests(_checkpoint(calibration.model, None))
    metadata = {
        _VERSION_KEY: VERSION,
        "model": calibration.model,
        "context": str(calibration.context),
        "identity": json.dumps(identity),
    }
    tensors = {f"{_PREFIX}{nth}": x.cpu().contiguous() for nth, x in calibration.layers.items()}
    Path(path).write_bytes(safetensors.torch.save(tensors, metadata))


def _read(path: str | os.PathLike[str]) -> tuple[Calibration, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if (version := metadata.get(_VERSION_KEY)) != VERSION:
                raise ValueError(f"its {_VERSION_KEY} is {version!r}, and not {VERSION!r}")
            names = file.keys()
            layers = {int(name.removeprefix(_PREFIX)): file.get_tensor(name) for name in names}
        for nth, x in layers.items():
            if not (x.dtype == torch.float32 and x.ndim == 3 and len(x) == 2):
                raise ValueError(f"layer {nth} is not float32 [2, kv_heads, head_dim]")
            check_calibration_values(f"layer {nth}", x)
        found = Calibration(
            dict(sorted(layers.items())), int(metadata["context"]), metadata["model"]
        )
        return found, dict(json.loads(metadata["identity"]))
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise ValueError(f"{path} cannot be read as a calibration: {error}; {_AGAIN}") from error


def load_calibration(
    path: str | os.PathLike[str], model: str, *, config: Any = None, revision: str | None = None
) -> Calibration:
    """Read a file of `foveal calibrate`. It raises a ValueError if that is for another model.

    It compares the model's sizes and RoPE settings. If the model's safetensors are on this machine,
    it also compares some of its weights.

    Args:
        path: The file.
        model: The name or the folder of the model that will run.
        config: Its transformers configuration, if that is not the one that it comes with.
        revision: Its revision on the hub.
    """
    found, identity = _read(path)
    config = config or transformers.AutoConfig.from_pretrained(model, revision=revision)
    own, digests = _settings(config), _digests(_checkpoint(model, revision))
    own |= {name: digests.get(name, x) for name, x in identity.items() if name.startswith(_WEIGHTS)}
    for name in own | identity:
        if own.get(name) != identity.get(name):
            raise ValueError(
                f"{path} is for another model: {found.model} has {identity.get(name)} for {name},"
                f" and {model} has {own.get(name)}; {_AGAIN}"
            )
    return found
