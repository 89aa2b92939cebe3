"""The choice of back end, the environment variables, and PyTorch's view of the ops."""

import inspect
import sys
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from support.machine import DEVICE, INTERPRETING, IS_HOPPER, finish, start_python
from support.mla_problems import assert_close, assert_same, random_problem
from support.mla_variants import APART, PACKED_INVARIANT, TREE, WINDOWED, each
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import foveal
from foveal.bench.host import small_calls
from foveal.ops.indexer import TOP_K, TopK
from foveal.ops.mla import MLA_DECODE, MlaDecode
from foveal.runtime import launch
from foveal.runtime.backends import UnsupportedError, choose, implementation
from foveal.runtime.private import repair_interpreter
from foveal.runtime.target import INTERPRETER, Target


def gpu(arch):
    return Target("cuda" if arch.startswith("sm") else "hip", arch, 100, 100_000)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (gpu("sm_90"), "hopper"),
        *[
            (gpu(arch), "portable")
            for arch in ("sm_80", "sm_89", "sm_100", "sm_120", "gfx942", "gfx950")
        ],
        (Target("cpu", "", 0, 0), "reference"),
        (INTERPRETER, "reference"),
    ],
)
def test_auto(target, expected):
    assert choose("auto", target, not target.is_gpu, str.upper)[:2] == (expected.upper(), expected)


@pytest.mark.parametrize("arch", ["sm_75", "gfx90a"])
def test_a_gpu_gets_the_reference_only_on_request(arch):
    with pytest.raises(UnsupportedError, match=f"this is {arch}. Pass backend='reference'"):
        choose("auto", gpu(arch), False, str)
    assert choose("reference", gpu(arch), False, str)[1] == "reference"


def test_no_other_device_gets_the_reference_unasked():
    assert choose("auto", INTERPRETER, False, str)[1] == "portable"
    with pytest.raises(UnsupportedError, match="this is mps"):
        choose("auto", Target("mps", "", 0, 0), False, str)


@triton.jit
def broken(size):
    tl.no_such_function(size)


@pytest.mark.compiles
def test_a_failed_compilation_is_not_repeated():
    before = launch._outcome.cache_info().misses
    for size in (1, 2):
        with pytest.raises(Exception, match="no_such_function"):
            launch.Launch(broken, 1, (size,), {}).compile(gpu("sm_90"))
    assert launch._outcome.cache_info().misses <= before + 1


def test_explicit_choice_raises_its_reason():
    problem = random_problem([5])
    with pytest.raises(ValueError, match="it needs an sm_90 GPU"):
        problem.decode("hopper", problem.lay_out(device="cpu"))


def test_environment_replaces_the_default_and_logs(backend, monkeypatch, capsys):
    problem = random_problem([5])
    monkeypatch.setenv("FOVEAL_BACKEND", backend)
    problem.check(None)
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("FOVEAL_LOG", "1")
    problem.check(None)
    problem.check("reference")
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith(f"foveal.mla_decode: {backend} (requested)")
    assert ("CTAs" in first) == (backend != "reference")
    assert second == "foveal.mla_decode: reference (requested)"


@pytest.mark.parametrize("value", ["", "0", "off", "OFF", "false", "False", "no"])
def test_words_that_turn_the_log_and_the_check_off(value, monkeypatch, capsys, fresh_calls):
    monkeypatch.setenv("FOVEAL_LOG", value)
    monkeypatch.setenv("FOVEAL_CHECK", value)
    monkeypatch.setattr(TOP_K, "check_contents", pytest.fail)
    monkeypatch.setattr(TOP_K, "_run_reference", lambda *_: None)  # which always checks
    foveal.top_k(torch.zeros(1, 4), 1)
    assert capsys.readouterr().err == ""


def test_a_backend_or_return_lse_of_another_type_is_named():
    for call in small_calls(torch.device("cpu")).values():
        for run in call, partial(foveal.plan, call):
            with pytest.raises(TypeError, match=r"^backend is \['portable'\]; pass 'auto'"):
                run(backend=["portable"])
        if "return_lse" in inspect.signature(call).parameters:
            with pytest.raises(TypeError, match=r"^return_lse is a str.*; pass True or False"):
                call(return_lse="no")


@pytest.fixture
def broken_gluon(monkeypatch, fresh_calls):
    """The Hopper back end has MLA, but a module of its kernels cannot be imported."""
    monkeypatch.delitem(sys.modules, "foveal.backends.hopper.mla", raising=False)
    monkeypatch.setitem(sys.modules, "foveal.backends.hopper.mla.m16", None)


def test_a_failed_import_is_not_taken_for_an_op_to_borrow(broken_gluon):
    find = partial(implementation, family=MLA_DECODE.family, op=MLA_DECODE.name)
    with pytest.warns(UserWarning, match="Gluon kernels do not build"):
        assert choose("auto", gpu("sm_90"), False, find)[1] == "portable"
    with pytest.raises(ValueError, match="Gluon kernels do not build"):
        choose("hopper", gpu("sm_90"), False, find)


@pytest.mark.skipif(not IS_HOPPER, reason="needs sm_90")
def test_broken_gluon_falls_back_with_a_warning(broken_gluon):
    problem = random_problem([300])
    with pytest.warns(UserWarning, match="Gluon kernels do not build"):
        assert_same(problem.check("auto"), problem.decode("portable"))
    with pytest.raises(ValueError, match="Gluon kernels do not build"):
        problem.decode("hopper")


IMPORT = """
import sys, torch, foveal, foveal.compat.aiter
assert not torch.cuda.is_initialized()
ours = [name for name in sys.modules if name.startswith(("foveal", "aiter"))]
print([name for name in ours if "hopper" in name or name == "aiter"])
"""


def test_import_starts_no_gpu_loads_no_gluon_and_takes_no_name():
    assert finish(start_python("-c", IMPORT)).splitlines()[-1] == "[]"


def test_a_matcher_accepts_its_own_class_only(fresh_calls):
    def record(logits, ends=None, selected=2):
        return TopK(logits, torch.zeros(4, 2, dtype=torch.int32), selected, ends=ends)

    TOP_K(record(x := torch.zeros(4, 8)), "reference")
    match, again = partial(TOP_K._latest, is_new=False), record(torch.ones(4, 8))
    assert match(again, "reference")[2] == (again.logits.data_ptr(), again.out.data_ptr(), *[0] * 4)
    for other in (x[:3], x.T.contiguous().T, x.int(), x.to("meta"), None, 3):
        assert match(record(other), "reference") is None
    for other in record(x, torch.ones(4, dtype=torch.int32)), record(x, selected=1):
        assert match(other, "reference") is None
    assert match(again, "portable") is None


def test_tensor_that_changes_shape_in_place_gets_a_new_call(backend):
    problem = random_problem([70, 70])
    q, kv, batch, *_ = problem.lay_out()
    problem.check(backend, (q, kv, batch))
    q.set_(q.transpose(0, 1).contiguous().transpose(0, 1))
    with torch.inference_mode():
        problem.check(backend, (q, kv, batch))
    problem.check(backend, (q, kv, batch))


@each([APART, TREE, PACKED_INVARIANT, WINDOWED[0]])
def test_torch_compile_passes_on_every_argument(variant):
    problem = random_problem([70, 3, 200], variant)
    arguments = problem.lay_out()
    options = {"softmax_scale": 0.04, "batch_invariant": variant.invariant, "return_lse": True}

    def layer(q, kv, batch, q_rope, kv_rope, tree_mask, sinks):
        return foveal.mla_decode(
            q, kv, batch, q_rope=q_rope, kv_rope=kv_rope, tree_mask=tree_mask, sinks=sinks,
            window=problem.window, **options,
        )  # fmt: skip

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_same(compiled(*arguments), layer(*arguments))


def small_layer(q):
    kv = foveal.quantize(q[0], "fp8")
    batch = foveal.Batch.ragged(torch.arange(3, dtype=torch.int32, device=q.device) * 8)
    return foveal.mla_decode(q, kv, batch, softmax_scale=0.04)


def test_tracers_and_fake_tensors_see_the_registered_op():
    q, other = torch.randn(2, 2, 16, 576, dtype=torch.bfloat16, device=DEVICE)
    assert torch.equal(make_fx(small_layer)(q)(other), small_layer(other))
    with FakeTensorMode() as mode:
        fake = mode.from_tensor(q)
        assert small_layer(fake).shape == (2, 16, 512)
    assert small_layer(q.to("meta")).shape == (2, 16, 512)


def test_registered_op_writes_its_outputs():
    problem = random_problem([70, 3])
    q, kv, batch, *_ = problem.lay_out()
    result = q.new_empty(2, 16, 512), q.new_empty(2, 16, dtype=torch.float32)
    call = MlaDecode(q, kv.data, result[0], batch._indices, problem.softmax_scale, result[1])
    torch.ops.foveal.mla_decode_(*MLA_DECODE.schema.flatten(call._replace(kv_scale=kv.scale)), None)
    assert_close(result, problem.expected())


@triton.jit
def there_and_back(source, narrow, wide, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    x = tl.load(source + at).to(tl.bfloat16)
    tl.store(narrow + at, x)
    tl.store(wide + at, x.to(tl.float32))


@pytest.mark.interpreted
@pytest.mark.skipif(not INTERPRETING, reason="needs TRITON_INTERPRET=1")
def test_repaired_interpreter_rounds_to_bfloat16():
    repair_interpreter()
    x = torch.randn(1024) * torch.logspace(-42, 30, 1024)
    narrow, wide = torch.empty_like(x, dtype=torch.bfloat16), torch.empty_like(x)
    there_and_back[(1,)](x, narrow, wide, 1024)
    assert torch.equal(narrow, x.bfloat16()) and torch.equal(wide, narrow.float())
