"""The arguments of the MLA prologue, and which of them each mode of quantisation takes."""

import math
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from latentops.torch_npu._checks import FLOATS, absent, one_of, refuse, scales, tensor

TILE = 128  # latents under one scale, in CacheQuant.PER_TILE


class WeightQuant(IntEnum):
    NONE = 0
    UP = 1  # weight_uq_qr is int8
    ALL = 2  # so are token_x, weight_dq and weight_dkv_kr


class CacheQuant(IntEnum):
    NONE = 0
    PER_TENSOR = 1  # kv_cache is int8, and so is the query
    PER_CHANNEL = 2  # both caches are int8
    PER_TILE = 3  # kv_cache holds int8 latents, then the rotary part in bf16, then fp32 scales


# The values of kv_cache_quant_mode that go with each weight_quant_mode.
_CACHES_OF_WEIGHTS = {0: (0,), 1: (0, 2, 3), 2: (0, 1, 3)}


@dataclass(frozen=True)
class PrologCall:
    """The arguments of `npu_mla_prolog_v3`. `check` covers all but the caches' shapes and index."""

    token_x: Tensor  # [T, He] or [B, S, He]
    weight_dq: Tensor  # [He, Hcq]
    weight_uq_qr: Tensor  # [Hcq, N * (D + Dr)]
    weight_uk: Tensor  # [N, D, Hckv]
    weight_dkv_kr: Tensor  # [He, Hckv + Dr]
    rmsnorm_gamma_cq: Tensor
    rmsnorm_gamma_ckv: Tensor
    rope_sin: Tensor  # [T, Dr] or [B, S, Dr]
    rope_cos: Tensor
    kv_cache: Tensor
    kr_cache: Tensor
    cache_index: Tensor | None = None
    dequant_scale_x: Tensor | None = None
    dequant_scale_w_dq: Tensor | None = None
    dequant_scale_w_uq_qr: Tensor | None = None
    dequant_scale_w_dkv_kr: Tensor | None = None
    quant_scale_ckv: Tensor | None = None
    quant_scale_ckr: Tensor | None = None
    smooth_scales_cq: Tensor | None = None
    actual_seq_len: Tensor | None = None
    k_nope_clip_alpha: Tensor | None = None
    rmsnorm_epsilon_cq: float = 1e-5
    rmsnorm_epsilon_ckv: float = 1e-5
    cache_mode: str = "PA_BSND"
    query_norm_flag: bool = False
    weight_quant_mode: int = 0
    kv_cache_quant_mode: int = 0
    query_quant_mode: int = 0
    ckvkr_repo_mode: int = 0
    quant_scale_repo_mode: int = 0
    qc_qr_scale: float = 1.0
    kc_scale: float = 1.0

    def check(self) -> None:
        self._check_modes()
        self._check_operands()
        self._check_scales()
        for name in ("rmsnorm_epsilon_cq", "rmsnorm_epsilon_ckv"):
            if not 0 <= getattr(self, name) < math.inf:
                refuse(name, "a finite number, 0 or more", getattr(self, name))

    def _check_modes(self) -> None:
        weights, caches = self.weight_quant_mode, self.kv_cache_quant_mode
        one_of("weight_quant_mode", weights, _CACHES_OF_WEIGHTS, "(fp8 is not implemented)")
        why = f"with weight_quant_mode {weights:d}"
        one_of("kv_cache_quant_mode", caches, _CACHES_OF_WEIGHTS[weights], why)
        why = f"with kv_cache_quant_mode {caches:d}"
        for name, mode in (
            ("query_quant_mode", CacheQuant.PER_TENSOR),
            ("ckvkr_repo_mode", CacheQuant.PER_TILE),
            ("quant_scale_repo_mode", CacheQuant.PER_TILE),
        ):
            one_of(name, getattr(self, name), [int(caches == mode)], why)

    def _check_operands(self) -> None:
        uk = tensor("weight_uk", self.weight_uk, ("N", "D", "Hckv"), FLOATS)
        heads, width, latent = uk.shape
        down = [torch.int8 if self.weight_quant_mode == WeightQuant.ALL else uk.dtype]
        up = [uk.dtype if self.weight_quant_mode == WeightQuant.NONE else torch.int8]
        x = tensor("token_x", self.token_x, dtypes=down)
        if x.ndim not in (2, 3):
            refuse("token_x", "shape [T, He] or [B, S, He]", list(x.shape))
        rotary = tensor("rope_sin", self.rope_sin, (*x.shape[:-1], "Dr"), FLOATS).shape[-1]
        if rotary % 2:
            refuse("rope_sin", "an even width", rotary)
        tensor("rope_cos", self.rope_cos, self.rope_sin.shape, FLOATS)
        rank = tensor("weight_dq", self.weight_dq, (x.shape[-1], "Hcq"), down).shape[1]
        tensor("weight_uq_qr", self.weight_uq_qr, (rank, heads * (width + rotary)), up)
        tensor("weight_dkv_kr", self.weight_dkv_kr, (x.shape[-1], latent + rotary), down)
        tensor("rmsnorm_gamma_cq", self.rmsnorm_gamma_cq, [rank], FLOATS)
        tensor("rmsnorm_gamma_ckv", self.rmsnorm_gamma_ckv, [latent], FLOATS)
        if self.kv_cache_quant_mode == CacheQuant.PER_TILE and latent % TILE:
            refuse("weight_uk", f"a last axis that tiles of {TILE} divide", latent)
        caches = self.kv_cache_quant_mode
        tensor("kv_cache", self.kv_cache, dtypes=[torch.int8 if caches else uk.dtype])
        is_int8 = caches == CacheQuant.PER_CHANNEL
        tensor("kr_cache", self.kr_cache, dtypes=[torch.int8 if is_int8 else uk.dtype])

    def _check_scales(self) -> None:
        """A scale is there if the modes use it, and not otherwise."""
        weights, caches = self.weight_quant_mode, self.kv_cache_quant_mode
        has_int8, is_all_int8 = weights != WeightQuant.NONE, weights == WeightQuant.ALL
        rank, latent = self.weight_dq.shape[1], self.weight_uk.shape[2]
        is_per_channel = caches == CacheQuant.PER_CHANNEL
        is_per_tensor = caches == CacheQuant.PER_TENSOR
        for name, is_used, *counts in (
            ("dequant_scale_x", is_all_int8, self.token_x.shape[:-1].numel()),
            ("dequant_scale_w_dq", is_all_int8, rank),
            ("dequant_scale_w_dkv_kr", is_all_int8, self.weight_dkv_kr.shape[1]),
            ("dequant_scale_w_uq_qr", has_int8, self.weight_uq_qr.shape[1]),
            ("smooth_scales_cq", has_int8 and self.smooth_scales_cq is not None, rank),
            ("quant_scale_ckv", is_per_channel or is_per_tensor, latent, 1),
            ("quant_scale_ckr", is_per_channel, self.rope_sin.shape[-1]),
            ("k_nope_clip_alpha", caches == CacheQuant.PER_TILE, 1),
        ):
            if is_used:
                scales(name, getattr(self, name), *counts)
            else:
                absent(
                    "(this kind of quantisation has no use for it)", **{name: getattr(self, name)}
                )
