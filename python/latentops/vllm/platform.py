"""vLLM's CPU platform, changed for the models that we serve and as it was for all others.

vLLM makes this class while it is still importing itself. So most of it, and our modules that need
it, are imported inside the methods.
"""

import logging
import os
import sys
from typing import Any
from unittest import mock

from vllm import envs, platforms
from vllm.utils.cpu_resource_utils import get_visible_memory_node
from vllm.utils.import_utils import resolve_obj_by_qualname

from latentops.vllm import _scope

logger = logging.getLogger("vllm.latentops")

# On AMD's CPUs vLLM may have chosen a subclass of CpuPlatform.
_Stock: Any = resolve_obj_by_qualname(
    platforms.cpu_platform_plugin() or "vllm.platforms.cpu.CpuPlatform"
)


def _is_ours(config: Any) -> bool:
    """Return whether we serve it. If we do not, and vLLM has no kernels to, say why."""
    # `vllm launch render` only tokenises, and shows that by asking for no cache.
    if (model := config.model_config) is None or envs.VLLM_CPU_KVCACHE_SPACE == 0:
        return False
    reason = _scope.why_model_is_not_ours(model) or _scope.why_options_are_not_ours(config)
    if not _scope.is_cpu_build():
        if reason := reason or _scope.why_weights_are_not_ours(model):
            raise ValueError(
                f"[latentops] {reason}. This vLLM has no CPU kernels of its own to fall back on;"
                " its CPU build does."
            )
    elif reason and model.quantization in _scope.FORMATS_AT_LOAD:
        raise ValueError(f"[latentops] {reason}, so --quantization cannot be {model.quantization}")
    elif reason and model.use_mla:
        logger.info("latentops leaves this model to vLLM's own kernels. %s", reason)
    return reason is None


def hide_gpu_triton() -> None:
    """The wheel brings CUDA's Triton, which cannot run a kernel on a CPU.

    vLLM still counts on it if it sees a GPU, or if CUDA_VISIBLE_DEVICES is empty. By now several of
    its modules hold a copy of that flag.
    """
    from vllm.triton_utils import HAS_TRITON

    if HAS_TRITON and not _scope.is_cpu_build():
        for name, module in list(sys.modules.items()):
            if name.startswith("vllm.") and "HAS_TRITON" in vars(module):
                vars(module)["HAS_TRITON"] = False


class LatentOpsPlatform(_Stock):  # type: ignore[misc]
    @classmethod
    def import_kernels(cls) -> None:
        if _scope.is_cpu_build():
            super().import_kernels()

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from latentops.vllm._weights import register_formats

        super().pre_register_and_update(parser)
        register_formats()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode
        from vllm.triton_utils import HAS_TRITON

        from latentops.vllm._weights import PackedWeights

        super().apply_config_platform_defaults(vllm_config)
        if not _is_ours(vllm_config):
            return
        vllm_config.parallel_config.worker_cls = _scope.WORKER
        # Our kernels do nearly all of a step, so compiling would only add minutes to the start.
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.kernel_config.enable_jit_warmup &= HAS_TRITON
        if _scope.why_weights_are_not_ours(vllm_config.model_config) is None:
            vllm_config.quant_config = PackedWeights.for_model(vllm_config.model_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.worker_cls != _scope.WORKER:
            super().check_and_update_config(vllm_config)
            return
        # Shown an MLA model, the parent imposes the limits of its own kernel: blocks of 16, and no
        # chunked prefill or prefix caching. On x86 it also insists on Triton, which we do not need.
        executor = vllm_config.parallel_config.distributed_executor_backend
        with (
            mock.patch.object(vllm_config, "model_config", None),
            mock.patch("vllm.triton_utils.HAS_TRITON", True),
        ):
            super().check_and_update_config(vllm_config)
        # The parent also moves a lone worker into a process of its own, to bind its threads, and
        # reserves a core for the scheduler. One NUMA node needs no binding, so we regain that core.
        if "VLLM_CPU_OMP_THREADS_BIND" not in os.environ and len(get_visible_memory_node()) == 1:
            vllm_config.parallel_config.distributed_executor_backend = executor

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        """From 0.34 vLLM has a runner that needs no Triton, but never chooses it on x86."""
        from vllm.triton_utils import HAS_TRITON

        return not HAS_TRITON

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        if _scope.is_cpu_build():
            super().register_triton_kernel_overrides()

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, *others: Any, **options: Any
    ) -> Any:
        from vllm.config import get_current_vllm_config

        is_ours = get_current_vllm_config().parallel_config.worker_cls == _scope.WORKER
        if is_ours and attn_selector_config.use_mla:
            name = "SparseBackend" if attn_selector_config.use_sparse else "Backend"
            return f"latentops.vllm._backend.{name}"
        return super().get_attn_backend_cls(
            selected_backend, attn_selector_config, *others, **options
        )
