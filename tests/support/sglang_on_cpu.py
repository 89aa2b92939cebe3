"""An SGLang platform that runs PyPI's CUDA wheel on the CPU, without its compiled extensions.

Layers take their PyTorch forms, and SGLang's Triton kernels are interpreted.
"""

import functools

ENGINE, GROUP = "sglang", "sglang.srt.platforms"
ENVIRONMENT = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",  # the one in Rust needs its own torch
}


def platform():
    return f"{__name__}.Platform"


@functools.cache
def __getattr__(name):
    if name != "Platform":
        raise AttributeError(name)
    from sglang.srt.platforms.cpu import CpuSRTPlatform
    from sglang.srt.platforms.device_mixin import PlatformEnum
    from sglang.srt.platforms.interface import PlatformCapabilities

    class Platform(CpuSRTPlatform):
        _enum = PlatformEnum.OOT
        capabilities = PlatformCapabilities()

        def get_dispatch_key_name(self):
            return "native"

        def post_load_model(self, model):
            from support import engine_runs

            engine_runs.watch()
            engine_runs.watch_prefixes(engine_runs.print_groups).start()

    return Platform
