"""`foveal calibrate`, its file, and the hook through which it sees a model's attention."""

import json
import re

import pytest
import torch
from support import real_model
from support.machine import DEVICE

from foveal.cli import main

hf = pytest.importorskip("transformers")

import safetensors.torch  # noqa: E402
from support import engine_runs  # noqa: E402

from foveal.integrations.calibration import (  # noqa: E402
    Calibration,
    check_replaceable,
    load_calibration,
    save_calibration,
)
from foveal.integrations.transformers import _calibrate  # noqa: E402

pytestmark = pytest.mark.usefixtures("on_reference")
LAYER = torch.ones(2, 1, 64)


@pytest.fixture
def folder(tmp_path):
    engine_runs.saved_model("llama", tmp_path / "llama")
    return tmp_path / "llama"


@pytest.fixture
def saved(folder, tmp_path):
    config, path = hf.AutoConfig.from_pretrained(folder), tmp_path / "saved"
    save_calibration(Calibration({0: LAYER, 1: LAYER * 2}, 300, str(folder)), path, config)
    return path


def tokens(*shape):
    return torch.randint(10, 60, shape, device=DEVICE)


@pytest.mark.parametrize("name", ["llama", "gemma", "oss"])
def test_the_hook_keeps_softcaps_sinks_and_windows(tmp_path, name):
    eager, ids, seen = engine_runs.saved_model(name, tmp_path), tokens(1, 60), []
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).to(DEVICE)
    own = model.config._attn_implementation
    with _calibrate.hooked(model, lambda layer, q, k, v: seen.append(layer) or (k, v)):
        torch.testing.assert_close(model(ids).logits, eager(ids).logits, rtol=1e-4, atol=1e-4)
    assert seen == [0, 1] and model.config._attn_implementation == own


def test_it_finds_a_bias_of_the_keys_and_their_balance():
    """RoPE hardly turns the last pair of channels, 31 and 63."""
    config = hf.Qwen2Config(**engine_runs.SMALL, num_key_value_heads=2, head_dim=64)
    model = hf.AutoModelForCausalLM.from_config(config).to(DEVICE).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias[31] = 60
        layer.self_attn.k_proj.weight[[5, 37]] *= 16
        layer.self_attn.q_proj.weight[[5, 37, 69, 101]] /= 16
    layers = _calibrate.find_calibration(model, tokens(4, 64), [0, 10, 20, 30])
    mean, factor = layers[0]
    assert mean[0, 31].item() == pytest.approx(60, abs=1) and mean[1].abs().max() < 1
    assert factor[0, [5, 37]].tolist() == pytest.approx([16, 16], rel=0.2)
    ids = tokens(64)
    plain = _calibrate.log_probabilities(model, ids, None)
    uncalibrated, calibrated = (
        (_calibrate.log_probabilities(model, ids, _calibrate.through_int4(x)) - plain).norm()
        for x in ({}, layers)
    )
    assert 0 < calibrated < uncalibrated / 2


def test_windows_cover_the_context():
    starts = _calibrate.window_starts(32, 256, 8192)
    assert [start * 32 // 7937 for start in starts] == list(range(32))
    assert _calibrate.window_starts(2, 256, 256) == [0, 0]


def test_the_file(saved, folder):
    with safetensors.safe_open(saved, "pt") as file:
        assert sorted(file.keys()) == ["layers.0", "layers.1"]
        metadata = file.metadata()
    assert (metadata["foveal_calibration"], metadata["context"]) == ("1", "300")
    assert json.loads(metadata["identity"])["num_key_value_heads"] == 1
    moved = folder.rename(folder.with_name("elsewhere"))
    found = load_calibration(saved, str(moved))
    assert (found.context, found.model) == (300, str(folder))
    assert torch.equal(torch.stack(list(found.layers.values())), torch.stack([LAYER, LAYER * 2]))


def test_another_model_is_refused(saved, folder, tmp_path):
    def refused(message, model, **options):
        with pytest.raises(ValueError, match=f"is for another model: .* for {message}"):
            load_calibration(saved, str(model), **options)

    engine_runs.saved_model("gemma", tmp_path / "gemma")
    refused("num_key_value_heads, and .* has 2", tmp_path / "gemma")
    config = hf.AutoConfig.from_pretrained(folder)
    config.rope_parameters["rope_theta"] = 5.0
    refused("rope_theta, and .* has 5.0", folder, config=config)
    tuned = hf.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    tuned.model.layers[0].self_attn.v_proj.weight.mul_(1.01)
    tuned.save_pretrained(tmp_path / "tuned")
    refused("weights of 0.self_attn.v_proj.weight", tmp_path / "tuned")


@pytest.mark.parametrize(
    ("tensors", "changes", "message"),
    [
        ({"layers.0": LAYER}, {"foveal_calibration": "2"}, "is '2', and not '1'"),
        ({"layers.0": LAYER}, {"context": "long"}, "'long'"),
        ({"layers.0": LAYER * 0}, {}, "layer 0 is not float32 finite means and positive factors"),
        ({"layers.0": LAYER * torch.inf}, {}, "layer 0 is not"),
        ({"layers.0": LAYER[0]}, {}, "layer 0 is not"),
        ({"weight": LAYER}, {}, "'weight'"),
    ],
)
def test_a_damaged_file_is_refused(saved, folder, tensors, changes, message):
    with safetensors.safe_open(saved, "pt") as file:
        metadata = file.metadata() | changes
    saved.write_bytes(safetensors.torch.save(tensors, metadata))
    with pytest.raises(ValueError, match=f"cannot be read as a calibration: .*{message}"):
        load_calibration(saved, str(folder))


@pytest.mark.parametrize("name", ["absent", "config.json", "model.safetensors"])
def test_another_kind_of_file_is_refused(folder, name):
    with pytest.raises(ValueError, match=r"cannot be read as a calibration.*foveal calibrate"):
        load_calibration(folder / name, str(folder))


def test_the_command_replaces_no_other_file(saved, folder, tmp_path, capsys):
    for model, out in (folder, folder / "model.safetensors"), (tmp_path / "other", saved):
        before = out.read_bytes()
        assert main(["calibrate", str(model), "--out", str(out)]) == 2
        assert "exists, and is no calibration of" in capsys.readouterr().err
        assert out.read_bytes() == before
    check_replaceable(saved, str(folder))


def test_the_command_on_a_real_model(tmp_path, monkeypatch, capsys):
    real_model.load()
    monkeypatch.chdir(tmp_path)
    flags = ["--context", "128", "--windows", "8", "--test-windows", "8"]
    assert main(["calibrate", real_model.NAME, *flags]) == 0
    output, (path,) = capsys.readouterr().out, tmp_path.glob("*.int4.safetensors")
    assert "Calibrating: 8 windows" in output and "over 8 x 128 other tokens" in output
    plain, rounded, calibrated = map(float, re.findall(r" (\d+\.\d{3}) ", output))
    assert plain < rounded < 1.3 * plain and calibrated < rounded
    found = load_calibration(path, real_model.NAME)
    assert found.context == 128 and [x.shape for x in found.layers.values()] == [(2, 3, 64)] * 30


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--context 9000", "--context is 9000, but the model has 8192 positions"),
        ("--context 100 --test-tokens 200", "--test-tokens is 200; pass the context, 100, or less"),
        ("--windows 4000", "--windows is 4000, but the text has only"),
        ("--out nowhere/file", "--out is nowhere/file; pass a file in a folder that exists"),
        ("--text nowhere", "No such file"),
    ],
)
def test_flags_that_cannot_be_served(tmp_path, monkeypatch, capsys, flags, message):
    real_model.load()
    monkeypatch.chdir(tmp_path)
    assert main(["calibrate", real_model.NAME, *flags.split()]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
