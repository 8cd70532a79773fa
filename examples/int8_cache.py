"""Prefills an int8 latent cache, leaves the keys in fp16, and measures what quantising lost."""

import numpy as np

import latentops as lo

TOKENS, LATENT, ROTARY = 300, 512, 64
random = np.random.default_rng(0)

kv = random.standard_normal((1, 1, TOKENS, LATENT + ROTARY)).astype(np.float16)
gamma = np.ones(LATENT, np.float16)
rotary = lo.Rotary(ROTARY, rope_theta=10_000)  # For a model, use lo.Rotary.from_config(config).
cos, sin = rotary.tables(np.arange(TOKENS)[None, None])

k_cache = np.zeros((8, 128, 1, ROTARY), np.float16)
c_kv_cache = np.zeros((8, 128, 1, LATENT), np.int8)
scale = np.array([127 / 5], np.float32)  # so that -5 to 5 fills int8
pages = np.array([6, 1, 3])

_, exact = lo.kv_rmsnorm_rope_cache(
    kv,
    gamma,
    cos,
    sin,
    pages * 128,
    k_cache,
    c_kv_cache,
    c_kv_scale=scale,
    cache_mode="PA_BLK_BNSD",
    is_output_kv=True,
)

assert exact is not None
read_back = c_kv_cache[pages].reshape(-1, LATENT)[:TOKENS] / scale
print(f"largest error: {abs(read_back - exact[0, 0]).max():.2f}")
