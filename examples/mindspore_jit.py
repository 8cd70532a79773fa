"""A decode step written for ms_custom_ops. Only the import and the device have changed."""

import mindspore as ms
import numpy as np
from mindspore import Tensor

import latentops.mindspore as ms_custom_ops

ms.set_device("CPU")


def decode_step(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    c_kv_cache: Tensor,
) -> None:
    ms_custom_ops.kv_rmsnorm_rope_cache(
        kv, gamma, cos, sin, index, k_cache, c_kv_cache, None, None, None, None, 1e-5, 2, False
    )


random = np.random.default_rng(0)
angles = np.tile(random.random((64, 1, 1, 32)), 2)
kv = Tensor(random.standard_normal((64, 1, 1, 576)), ms.float16)
gamma = Tensor(np.ones(512), ms.float16)
cos, sin = Tensor(np.cos(angles), ms.float16), Tensor(np.sin(angles), ms.float16)
index = Tensor(np.arange(64) * 128, ms.int64)
k_cache = Tensor(np.zeros((576, 128, 1, 64), np.float16))
c_kv_cache = Tensor(np.zeros((576, 128, 1, 512), np.float16))

ms.jit(decode_step)(kv, gamma, cos, sin, index, k_cache, c_kv_cache)
print("rows written:", c_kv_cache.asnumpy().any(-1).sum())
