"""A model with real weights, and its attention's inputs.

FOVEAL_TEST_MODEL names a folder with a copy of the model. For a host that has neither that nor a
network, `python tests/support/real_model.py FILE` saves the inputs, and FOVEAL_TEST_ACTIVATIONS
names FILE.
"""

import functools
import os
import sys

import pytest
import torch

NAME = os.environ.get("FOVEAL_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
LAYERS = 0, 11, 29
TEXT = (
    "A lighthouse keeper on a northern island kept two books. In the first she wrote the weather:"
    " wind, cloud, and the height of the waves at 6, 12 and 18 o'clock. In the second she listed"
    " every ship that passed.\n\n"
    "def busiest(log):\n    return max(log, key=lambda day: day.ships)\n"
)


@functools.cache
def load():
    """The model, in float32 on the CPU, and its tokenizer."""
    transformers = pytest.importorskip("transformers")
    for is_local in (True, False):
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, local_files_only=is_local)
            model = transformers.AutoModelForCausalLM.from_pretrained(
                NAME, dtype=torch.float32, local_files_only=is_local
            )
            return model, tokenizer
        except (OSError, RuntimeError, ValueError) as error:
            problem = error
    pytest.skip(f"{NAME} cannot be loaded: {problem}")


@torch.no_grad()
def capture(tokens):
    """For each of LAYERS: q, k and v after RoPE, as `[tokens, heads, size]` in bfloat16."""
    (model, tokenizer), found = load(), {}
    functions = pytest.importorskip("transformers").AttentionInterface

    def record(module, *heads, **options):
        if module.layer_idx in LAYERS:
            found[module.layer_idx] = [
                x[0].transpose(0, 1).bfloat16().contiguous() for x in heads[:3]
            ]
        return functions()["sdpa"](module, *heads, **options)

    functions.register("capturing", record)
    model.set_attn_implementation("capturing")
    ids = torch.tensor([tokenizer.encode(TEXT * (tokens // 64 + 1))[:tokens]])
    model.cpu().base_model(ids, use_cache=False)
    return found


@functools.cache
def activations(tokens):
    path = os.environ.get("FOVEAL_TEST_ACTIVATIONS")
    return torch.load(path, weights_only=True) if path else capture(tokens)


if __name__ == "__main__":
    torch.save(capture(700), sys.argv[1])
