"""`bench v4`, on small cases."""

import pytest
import torch

from foveal.bench.result import load
from foveal.bench.v4 import Case, make_inputs
from foveal.cli import main


@pytest.mark.parametrize("flags", ["--batch 3", "--batch 3 --decode --lengths log-uniform"])
def test_a_run_is_checked_and_saved(tmp_path, flags):
    flags += f" --keys 200 --heads 8 --selected 20 --json {tmp_path / 'v4.json'}"
    assert main(["bench", "v4", *flags.split()]) == 0
    assert [row["correct"] for row in load(tmp_path / "v4.json")["rows"]] == [True]


@pytest.mark.parametrize("case", [Case(140, 140, selected=9), Case(4, 900, True, selected=9)])
def test_a_token_lists_its_window_and_some_earlier_compressed_keys(case):
    x = make_inputs(case._replace(heads=1), torch.device("cpu"))
    assert x.lengths.tolist() == [min(end, 128) for end in case.ends()]
    assert x.extra_lengths.tolist() == [min(end // 4, 9) for end in case.ends()]
    assert [len(set(row) - {-1}) for row in x.indices.tolist()] == x.lengths.tolist()
    assert len(set(x.indices.flatten().tolist()) - {-1}) == (512 if case.decode else 140)


def test_a_prefill_has_no_lengths(capsys):
    assert main(["bench", "v4", "--lengths", "log-uniform"]) == 2
    assert "pass --decode" in capsys.readouterr().err
