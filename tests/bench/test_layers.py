"""`bench layers`, on small layers."""

import sys

import pytest
import torch
from support.machine import DEVICE, HAS_GPU

from foveal.bench import result
from foveal.bench.layers import FAMILY, LATENT, LAYERS, SDPA, Case
from foveal.cli import main

pytest.importorskip("transformers")


def test_the_command_checks_and_saves_each_layer(tmp_path, capsys):
    path, shape = tmp_path / "layers.json", ["--batch", "2", "--keys", "64"]
    assert main(["bench", "layers", *shape, "--json", str(path)]) == 0
    rows = result.load(path)["rows"]
    assert [row["layer"] for row in rows] == list(LAYERS)
    for row in rows:
        assert list(row["peers"]) == ["sdpa"] * HAS_GPU
        assert all(x["correct"] and x["error"] > 0 for x in (row, *row["peers"].values()))
    assert LATENT in capsys.readouterr().out


@pytest.mark.parametrize("layer", LAYERS)
def test_the_peer_is_right_at_every_call_and_a_wrong_output_is_not(layer):
    inputs = FAMILY.make_inputs(Case(2, 20, layer, heads=4), DEVICE)
    expected, (call,) = FAMILY.expected(inputs), SDPA.prepare([inputs])
    assert inputs.theirs.layer.config._attn_implementation == "sdpa"
    assert inputs.ours.layer.config._attn_implementation == "foveal"
    assert torch.equal(call(), call()) and FAMILY.judge(expected, [call()])["correct"]
    assert not FAMILY.judge(expected, [call(), call().flip(0)])["correct"]
    matrices = (x for x in inputs.theirs.layer.parameters() if x.ndim == 2)
    assert inputs.case.weights == sum(x.numel() for x in matrices)


@pytest.mark.parametrize("flags", [["--backend", "portable"], ["--lengths", "one-long"]])
def test_a_flag_that_it_cannot_follow_is_refused(flags, capsys):
    assert main(["bench", "layers", *flags]) == 2
    assert f"{flags[0]} is given" in capsys.readouterr().err


def test_without_transformers_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "foveal.integrations.transformers", raising=False)
    assert main(["bench", "layers", "--batch", "1", "--keys", "8"]) == 2
    assert "pip install --upgrade transformers" in capsys.readouterr().err
