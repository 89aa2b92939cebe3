"""Calls of the DeepGEMM drop-in, and the logits that they should give."""

import torch

from foveal.compat import deep_gemm
from support.cache_bytes import FP32, raw
from support.indexer_calls import codes, factors, plain_logits
from support.machine import DEVICE
from support.mla_problems import index

KEYS, PAGE = 150, 64
STARTS, ENDS = [0, 3, 70, 9, 100, 131] * 3, [150, 4, 135, 9, 40, 150] * 3
TABLE = [[4, 0, 2], [1, 5, 3]]


def ragged_call(rows=18):
    return {
        "q": (codes(rows, 4, 32), None),
        "kv": (codes(KEYS, 32), factors(KEYS, least=1)),
        "weights": factors(rows, 4),
        "cu_seq_len_k_start": index(STARTS[:rows]),
        "cu_seq_len_k_end": index(ENDS[:rows]),
    }


def ragged_expected(call):
    q, kv, weights, starts, ends = call.values()
    return plain_logits(q[0], *kv, weights, starts.tolist(), ends.tolist())


def paged_call(lengths, tokens):
    """The pages lie apart, as in a pool that holds more than keys."""
    parts = codes(6, PAGE * 32), factors(6, PAGE, least=1), factors(6, 4)
    pool = torch.cat([raw(part) for part in parts], 1).to(DEVICE)
    return {
        "q": (codes(2, tokens, 4, 32), None),
        "kv_cache": pool[:, : PAGE * 36].view(6, PAGE, 1, 36),
        "weights": factors(2 * tokens, 4),
        "context_lens": index(lengths),
        "block_table": index(TABLE),
        "schedule_meta": deep_gemm.get_paged_mqa_logits_metadata(index(lengths), PAGE, 66),
        "max_context_len": 200,
    }


def paged_expected(call, ends):
    q, pool = call["q"][0], raw(call["kv_cache"]).flatten(1)
    weights, found = call["weights"].view(2, -1, 4), []
    for nth, pages in enumerate(TABLE):
        k = pool[pages, : PAGE * 32].reshape(-1, 32).view(q.dtype)
        scales = pool[pages, PAGE * 32 :].flatten().view(FP32)
        found.append(plain_logits(q[nth], k, scales, weights[nth], [0] * q.shape[1], ends[nth]))
    spare = call["max_context_len"] - 3 * PAGE  # a negative one cuts
    return torch.nn.functional.pad(torch.cat(found), (0, spare), value=-torch.inf)
