"""A layer that writes its cache inside torch.compile, in one graph and with no copy."""

import torch

import latentops as lo


class LatentWriter(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = torch.nn.Linear(256, 512 + 64)
        self.gamma = torch.nn.Parameter(torch.ones(512))
        self.rows = torch.nn.Buffer(torch.zeros(16, 128, 1, 512 + 64))  # one buffer, as in vLLM

    def forward(self, hidden: torch.Tensor, angles: torch.Tensor, slots: torch.Tensor) -> None:
        kv, angles = self.project(hidden)[:, None, None], angles[:, None, None]
        c_kv_cache, k_cache = self.rows[..., :512], self.rows[..., 512:]
        lo.kv_rmsnorm_rope_cache(
            kv, self.gamma, angles.cos(), angles.sin(), slots, k_cache, c_kv_cache, cache_mode="PA"
        )


layer = LatentWriter()
compiled = torch.compile(layer, fullgraph=True, dynamic=True)
with torch.inference_mode():
    for slots in torch.arange(64).split([40, 24]):
        compiled(torch.randn(len(slots), 256), torch.rand(len(slots), 32).tile(2), slots)
print("rows written:", int(layer.rows.any(-1).sum()))
