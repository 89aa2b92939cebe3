"""The example of MLA prefill over a prefix that is expanded a chunk at a time."""

import runpy

import pytest
import torch
from support.machine import DEVICE, ROOT
from support.mla_problems import assert_rows_close
from support.plain_attention import attend

import foveal

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "chunked_mla_prefill.py"))


def expected(layer):
    """One pass in float64, over keys and values that are rounded as the model rounds them."""
    q, cache, weight = (x.cpu() for x in layer)
    kv = (cache[:, :512].double() @ weight.double().T).to(q.dtype).view(len(cache), -1, 256)
    k = torch.cat([kv[..., :128], cache[:, None, 512:].expand(-1, q.shape[1], -1)], -1)
    return attend(q, k, kv[..., 128:], 192**-0.5, True)[0]


@pytest.mark.usefixtures("chosen")
@pytest.mark.parametrize("prefix", [0, 45])
def test_chunks_give_the_result_of_one_pass(prefix):
    layer = EXAMPLE["make_layer"](9, prefix, 2, DEVICE)
    for out in EXAMPLE["chunked_prefill"](layer, 32), EXAMPLE["one_pass"](layer):
        assert out.dtype == torch.bfloat16
        assert_rows_close(out.cpu(), expected(layer))


def test_many_chunks_stay_small_and_accurate(monkeypatch):
    layer, expanded, native = EXAMPLE["make_layer"](4, 400, 2, DEVICE), [], foveal.flash_attention

    def watched(q, k, v, **options):
        expanded.append(k.untyped_storage().nbytes())
        return native(q, k, v, **options)

    monkeypatch.setattr(foveal, "flash_attention", watched)
    assert_rows_close(EXAMPLE["chunked_prefill"](layer, 4).cpu(), expected(layer))
    assert expanded == [4 * 2 * 256 * 2] * 101  # bytes of four keys' two heads


@pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU it takes gigabytes")
def test_main(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    EXAMPLE["main"]()
    assert float(capsys.readouterr().out.split()[-1]) < 8e-3
