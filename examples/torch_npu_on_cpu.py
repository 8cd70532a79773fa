"""A decode step of an MLA layer, written for torch_npu. Only the import and the device changed."""

import torch

import latentops.torch_npu as torch_npu

device, dtype = "cpu", torch.bfloat16
batch, hidden, heads, page_size = 64, 2048, 16, 128


def random(*shape: int) -> torch.Tensor:
    return 0.02 * torch.randn(shape, dtype=dtype, device=device)


def weight(*shape: int) -> torch.Tensor:
    return torch_npu.npu_format_cast(random(*shape), 29)  # NZ on an NPU, and unchanged on a CPU


w_dq, w_uq_qr, w_dkv_kr = weight(hidden, 1536), weight(1536, heads * 192), weight(hidden, 576)
w_uk, w_uv = random(heads, 128, 512), random(heads, 512, 128)
gamma_q, gamma_kv = 1 + random(1536), 1 + random(512)
kv_cache = torch.zeros(batch, page_size, 1, 512, dtype=dtype, device=device)
kr_cache = torch.zeros(batch, page_size, 1, 64, dtype=dtype, device=device)

# The first token of each sequence, which has a page of its own.
x, angles = random(batch, hidden), torch.zeros(batch, 64, dtype=dtype, device=device)
pages = torch.arange(batch, device=device)

weights = w_dq, w_uq_qr, w_uk, w_dkv_kr, gamma_q, gamma_kv
q, q_rope, _, _, _ = torch_npu.npu_mla_prolog_v3(
    x, *weights, angles.sin(), angles.cos(), kv_cache, kr_cache, cache_index=pages * page_size
)
latents = kv_cache.view(batch, 1, page_size, 512)
attended, _ = torch_npu.npu_fused_infer_attention_score_v2(
    q[:, :, None],
    latents,
    latents,
    query_rope=q_rope[:, :, None],
    key_rope=kr_cache.view(batch, 1, page_size, 64),
    num_query_heads=heads,
    num_key_value_heads=1,
    input_layout="BNSD_NBSD",
    softmax_scale=192**-0.5,
    block_table=pages[:, None].int(),
    block_size=page_size,
    actual_seq_kvlen=[1] * batch,
)
out = torch_npu.npu_transpose_batchmatmul(attended.view(heads, batch, 512), w_uv, perm_y=(1, 0, 2))
print("result:", list(out.shape))
print("rows written:", int(kv_cache.any(-1).sum()))
