"""kv_b_proj, which attention folds into its other products instead of calling it."""

from typing import Any, NamedTuple

import torch

import latentops as lo
from latentops._models.floats import is_ours_faster
from latentops._packed import PackedWeight


class SplitKvB(NamedTuple):
    """kv_b_proj as GGUF keeps it. The keys' blocks run along the other axis, so it stays in two."""

    keys: PackedWeight  # [H, Dv, nope]
    values: PackedWeight  # [H, value, Dv]

    @property
    def shape(self) -> tuple[int, int]:
        heads, latent, nope = self.keys.shape
        return heads * (nope + self.values.shape[1]), latent

    @property
    def format(self) -> str:
        return "+".join(dict.fromkeys(each.format for each in self))

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    def unpack(self) -> torch.Tensor:
        keys, values = (torch.as_tensor(each.unpack()) for each in self)
        return torch.cat([keys.mT, values], dim=1).flatten(0, 1)

    def expand(self, latent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each head's keys and values, from [..., Dv]."""
        x = latent[..., None, :].expand(*latent.shape[:-1], self.keys.shape[0], -1)
        return lo.head_linear(x, self.keys, transposed=True), lo.head_linear(x, self.values)


def halves_of(weight: Any) -> tuple[Any, Any]:
    """Return the weights that hold the key projections and the value projections."""
    return (weight.keys, weight.values) if isinstance(weight, SplitKvB) else (weight, weight)


class KvB(NamedTuple):
    weight: Any  # [H * (nope + value), Dv]: each head's key projection, then its value's
    heads: int
    nope: int

    def absorb(self, q_nope: torch.Tensor) -> torch.Tensor:
        """[T, H, nope] becomes [T, H, Dv]."""
        is_split = isinstance(self.weight, SplitKvB)
        return lo.head_linear(q_nope, halves_of(self.weight)[0], transposed=not is_split)

    def values_of(self, latents: torch.Tensor) -> torch.Tensor:
        """[T, H, Dv] becomes [T, H, value]."""
        first_row = 0 if isinstance(self.weight, SplitKvB) else self.nope
        return lo.head_linear(latents, halves_of(self.weight)[1], first_row=first_row)

    def expand(self, latents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """[T, Dv] becomes the keys [T, H, nope] and the values [T, H, value]."""
        weight = self.weight
        if isinstance(weight, SplitKvB):
            return weight.expand(latents)
        is_torchs = getattr(weight, "dtype", None) == latents.dtype and not is_ours_faster(latents)
        both = latents @ weight.T if is_torchs else lo.linear(latents, weight)
        both = both.unflatten(1, (self.heads, -1))
        return both[..., : self.nope], both[..., self.nope :]

    def last_value_rows(self) -> torch.Tensor:
        """Return each head's last row, [H, Dv]. Multiplying it by 1 reads it from any format."""
        values = halves_of(self.weight)[1]
        rows = values.shape[-2] // (self.heads if len(values.shape) == 2 else 1)
        ones = torch.ones(self.heads, 1, dtype=torch.float32, device="cpu")
        return lo.head_linear(ones, values, first_row=rows - 1, transposed=True)
