"""`bench prefixes`, on small cases."""

import pytest
from support.machine import DEVICE
from support.shared_problems import groups_in

from foveal.bench import result
from foveal.bench.prefixes import FAMILY, Case
from foveal.cli import main


def test_the_command_checks_each_way_to_call(tmp_path):
    path = tmp_path / "prefixes.json"
    flags = "--attention gqa mla --batch 6 --keys 20 --shared 512 --groups 2"
    assert main(["bench", "prefixes", *flags.split(), "--json", str(path)]) == 0
    rows = result.load(path)["rows"]
    assert [row["attention"] for row in rows] == ["gqa", "mla"]
    for row in rows:
        assert list(row["baselines"]) == ["our plain batch", "our two passes"]
        assert all(x["correct"] and x["error"] > 0 for x in (row, *row["baselines"].values()))


@pytest.mark.parametrize("attention", ["gqa", "mla"])
def test_the_table_shares_what_the_case_says(attention):
    case = Case(6, 64, attention, shared=512, groups=2, common=256)
    inputs = FAMILY.make_inputs(case, DEVICE)
    batch, page_size = inputs.keywords()["batch"], inputs.whole.case.page_size
    found = [(keys, [x for x, _ in members]) for keys, members in groups_in(batch)[1]]
    assert found == [
        (range(256), list(range(6))),
        (range(256, 768), [0, 2, 4]),
        (range(256, 768), [1, 3, 5]),
    ]
    distinct = len(inputs.whole.table.unique()) * page_size
    assert distinct == 256 + 2 * 512 + 6 * 64 == case.distinct().keys


@pytest.mark.parametrize(
    "flags", ["--shared 100", "--common 65", "--groups 9 --batch 8", "--lengths one-long"]
)
def test_a_case_that_cannot_be_drawn_is_refused(flags, capsys):
    assert main(["bench", "prefixes", *flags.split()]) == 2
    assert f"{flags.split()[0]} is " in capsys.readouterr().err
