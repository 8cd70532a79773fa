"""A decode step written for torch_npu. Only the import and the device have changed."""

import torch

import latentops.torch_npu as torch_npu

device, dtype = "cpu", torch.bfloat16
kv = torch.randn(64, 1, 1, 576, dtype=dtype, device=device)
gamma = torch.ones(512, dtype=dtype, device=device)
angles = torch.rand(64, 1, 1, 32, dtype=dtype, device=device).tile(2)
slots = torch.arange(64, device=device) * 128
k_cache = torch.zeros(576, 128, 1, 64, dtype=dtype, device=device)
ckv_cache = torch.zeros(576, 128, 1, 512, dtype=dtype, device=device)

k_cache, ckv_cache, _, _ = torch_npu.npu_kv_rmsnorm_rope_cache(
    kv, gamma, angles.cos(), angles.sin(), slots, k_cache, ckv_cache, epsilon=1e-6, cache_mode="PA"
)
print("rows written:", int(ckv_cache.any(-1).sum()))
