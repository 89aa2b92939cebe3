"""Runs of vLLM in which tokens see later keys: images, spans and requests that are not causal."""

import dataclasses
from unittest import mock

import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from support import engine_runs
from support.engine_runs import IMAGE_IDS, IMAGE_SIZE, IMAGE_TOKENS, WINDOW
from support.machine import DEVICE, HAS_GPU

LENGTHS = 60, 7, 45  # of prompts that fit in one step together
RANGES = [(2, 5), (6, 6), (9, 39)]  # with inclusive ends. The last is longer than the window.
NOT_CAUSAL = LENGTHS[0]


def short_prompts():
    long = engine_runs.prompts(160)[0]
    return [long[100 * nth :][:length] for nth, length in enumerate(LENGTHS)]


def _with_steps(**changes):
    """Changes fields of each step, as a model's own state does."""
    from foveal.integrations.vllm._gqa import Builder

    build = Builder.build

    def changed(self, common_prefix_len, common_attn_metadata, fast_build=False):
        step = common_attn_metadata
        step = dataclasses.replace(step, **{name: x(step) for name, x in changes.items()})
        if HAS_GPU:
            return build(self, 0, step)
        with mock.patch.object(Builder, "build", build):  # as a graph that is captured and replayed
            captured = self.build_for_cudagraph_capture(
                dataclasses.replace(step, mm_req_doc_ranges=None)
            )
        build(self, 0, step)
        return captured

    return mock.patch.object(Builder, "build", changed)


def with_spans():
    return _with_steps(mm_req_doc_ranges=lambda x: dict.fromkeys(range(x.num_reqs), RANGES))


def with_causal_flags():
    flags = torch.zeros(8, dtype=torch.int32, device=DEVICE)
    return _with_steps(causal=lambda x: flags[: x.num_reqs].copy_(x.seq_lens != NOT_CAUSAL))


def masked(model, option):
    """The model under the dense masks that the option stands for."""

    def call(ids):
        k, prompt = torch.arange(ids.shape[1], device=DEVICE), ids.shape[1] - engine_runs.NEW_TOKENS
        q = k[:, None]
        everywhere = in_windows = k <= q
        for start, last in RANGES if option == "spans" else ():
            in_windows = in_windows | ((q >= start) & (k <= last) & (k < prompt))
        if option == "flags" and prompt == NOT_CAUSAL:
            everywhere = everywhere | (k < prompt)
            in_windows = everywhere & (k - q < WINDOW)
        seen = {"full_attention": everywhere, "sliding_attention": in_windows & (q - k < WINDOW)}
        masks = {name: x.float().log()[None, None] for name, x in seen.items()}
        return model(ids, attention_mask=masks)

    return call


def rename_vision_weights(folder):
    """vLLM expects the names of Google's checkpoints, which transformers no longer writes."""
    weights = load_file(path := f"{folder}/model.safetensors")
    old, new = "vision_tower.", "vision_tower.vision_model."
    save_file({name.replace(old, new): x.clone() for name, x in weights.items()}, path)


def save_processor(folder):
    """Gemma 3's, over a vocabulary of the tokens that vLLM looks for and of placeholders."""
    names = {index: f"<{name}>" for name, index in IMAGE_IDS.items()}
    names |= {5 + count: "\n" * count for count in range(1, 5)}
    vocabulary = {names.get(x, f"<{x}>"): x for x in range(engine_runs.VOCABULARY)}
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(vocabulary, [("\n", "\n")])), pad_token="<0>",
        extra_special_tokens={f"{name}_token": f"<{name}>" for name in IMAGE_IDS},
    )  # fmt: skip
    images = hf.Gemma3ImageProcessorPil(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE})
    hf.Gemma3Processor(images, tokenizer, image_seq_length=IMAGE_TOKENS).save_pretrained(folder)
    return images


def image_error(model, processor, answers):
    """Prompts with two images, none and one. The first comes in chunks."""
    pixels = torch.randint(256, (3, 4, 4, 3), generator=torch.Generator().manual_seed(0)).byte()
    images = [Image.fromarray(x.numpy()).resize((IMAGE_SIZE,) * 2) for x in pixels]
    text, mark = engine_runs.prompts(160)[0], [IMAGE_IDS["boi"]]
    prompts = [
        (text[:3] + mark + text[:150] + mark + text[:2], images[:2]),
        (text[50:70], []),
        (text[80:90] + mark + text[:1], images[2:]),
    ]
    requests = [
        {"prompt_token_ids": ids} | ({"multi_modal_data": {"image": own}} if own else {})
        for ids, own in prompts
    ]
    errors = []
    for (_, own), answer in zip(prompts, answers(requests), strict=True):
        values = processor(own, return_tensors="pt").pixel_values.to(DEVICE) if own else None

        def call(ids, values=values):
            return model(ids, values, token_type_ids=(ids == IMAGE_IDS["image"]).long())

        errors.append(engine_runs.generation_error(call, [answer]))
    return max(errors)
