"""A vLLM platform that runs PyPI's CUDA wheel on the CPU, without its compiled extensions.

vLLM's own Triton kernels are interpreted. The back end is chosen and checked as on a GPU.
"""

import functools

ENGINE, GROUP = "vllm", "vllm.platform_plugins"
ENVIRONMENT = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # or vLLM turns Triton off
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or each rank wants a NUMA node
}


def platform():
    return f"{__name__}.Platform"


@functools.cache
def __getattr__(name):
    """vLLM's classes cannot be imported while it looks for its platform."""
    if name not in ("Platform", "Worker"):
        raise AttributeError(name)
    return _platform() if name == "Platform" else _worker()


def _platform():
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import DeviceCapability

    class Platform(CpuPlatform):
        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
            backend, config = selected_backend.get_class(), attn_selector_config._asdict()
            hopper = DeviceCapability(9, 0)
            if reasons := backend.validate_configuration(device_capability=hopper, **config):
                raise ValueError(f"{selected_backend.name}: {reasons}")
            return ".".join(backend.full_cls_name())

        @classmethod
        def get_mla_prefill_backend_cls(cls, mla_selector_config):
            from vllm.config import get_current_vllm_config

            return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()

        @classmethod
        def check_and_update_config(cls, vllm_config):
            vllm_config.parallel_config.worker_cls = f"{__name__}.Worker"
            vllm_config.scheduler_config.async_scheduling = False
            compilation = vllm_config.compilation_config
            compilation.cudagraph_capture_sizes, compilation.compile_sizes = [], []
            compilation.custom_ops = ["none"]  # PyTorch's norms, RoPE and activations

    return Platform


def _round_as_a_gpu_does():
    """The interpreter's own conversions to bfloat16 and FP8 are off by a level or more."""
    import torch
    import triton.language as tl
    from triton.runtime import interpreter

    from foveal.runtime.private import repair_interpreter

    repair_interpreter()
    original = interpreter._convert_float

    def convert(data, source, result, rounding):
        if (source, result) != (tl.float32, tl.float8e4nv):
            return original(data, source, result, rounding)
        codes = torch.tensor(data).clamp(-448, 448).to(torch.float8_e4m3fn)
        return codes.view(torch.uint8).numpy()

    interpreter._convert_float = convert


def _worker():
    import torch
    from triton.runtime.interpreter import InterpretedFunction
    from vllm import _cpu_ops
    from vllm.v1.worker.cpu_worker import CPUWorker

    def gather(cache, out, table, indptr, requests, starts):
        _cpu_ops.gather_mla_context_cache_cpu(
            src_cache=cache, dst=out, block_table=table, starts=starts, cu_seq_lens=indptr
        )

    # The first two are in extensions. DCP needs the last two.
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C_cache_ops.cp_gather_cache = gather
    InterpretedFunction.constexprs = ()
    _round_as_a_gpu_does()
    return CPUWorker
