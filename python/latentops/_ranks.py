"""What the ranks that share a context send each other, over torch.distributed."""

import contextlib
import zlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from latentops._attention import merge_attention

# Tags keep our messages apart from each other, and from the caller's.
_CHECKSUM, _RESULT, _NEVER_SENT = range(0x1A7E, 0x1A7E + 3)
_MOST_VALUES = 1 << 22  # in the parts that are merged at once


class Ranks:
    """A process group, in which every rank makes the same calls. Errors name `caller`."""

    def __init__(self, caller: str, group: "dist.ProcessGroup | None") -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise ValueError(
                f"[{caller}] group: expected torch.distributed.init_process_group to have been"
                " called, got no process group"
            )
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"[{caller}] group: expected a ProcessGroup that has this rank, got {group!r}"
            )
        if "cpu" not in (backends := dist.get_backend_config(group)):
            raise ValueError(f"[{caller}] group: expected a back end for CPUs, got {backends}")
        self.caller, self.group = caller, group
        self.rank, self.size = group.rank(), group.size()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    def agree(self, what: str, *facts: object) -> None:
        """Raise on every rank unless all give the same facts. Tensors count by their bytes."""
        digest = 0
        for fact in facts:
            if isinstance(fact, torch.Tensor):
                data = fact.detach().flatten().contiguous().view(torch.uint8)
                digest = zlib.crc32(data.numpy().data, digest)
                fact = fact.shape
            digest = zlib.crc32(repr(fact).encode(), digest)
        digests = self._gather(torch.tensor([digest]), _CHECKSUM).flatten().tolist()
        if others := [rank for rank, each in enumerate(digests) if each != digests[0]]:
            raise ValueError(
                f"[{self.caller}] {what}: expected the same on every rank, got a difference"
                f" between rank 0 and rank {others[0]}"
            )

    def merge(self, out: torch.Tensor, lse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Merge every rank's out [T, H, D] and lse [T, H], in the order of the ranks."""
        merged, merged_lse = torch.empty_like(out), torch.empty_like(lse)
        step = max(1, _MOST_VALUES // max(1, self.size * out.shape[1:].numel()))
        for start in range(0, len(out), step):
            tokens = slice(start, start + step)
            ours = torch.cat([out[tokens].float(), lse[tokens, :, None]], dim=-1)
            parts = self._gather(ours, _RESULT)
            merged[tokens], merged_lse[tokens] = merge_attention(parts[..., :-1], parts[..., -1])
        return merged, merged_lse

    def _gather(self, ours: torch.Tensor, tag: int) -> torch.Tensor:
        # Straight to each peer, not round a ring: one hop, and each sees a death for itself.
        parts = ours.new_empty(self.size, *ours.shape)
        parts[self.rank] = ours
        try:
            pending = [self.group.recv([parts[peer]], peer, tag) for peer in self._peers()]
            pending += [self.group.send([ours], peer, tag) for peer in self._peers()]
            for work in pending:
                work.wait()
        except RuntimeError as error:
            self.hang_up()
            raise RuntimeError(
                f"[{self.caller}] rank {self.rank} lost a peer, which has died, failed, or not"
                " answered within the group's timeout. The group cannot be used again."
            ) from error
        return parts

    def _peers(self) -> list[int]:
        return [peer for peer in range(self.size) if peer != self.rank]

    def hang_up(self) -> None:
        """Fail the ranks that are waiting for us. gloo closes its connections at a timeout."""
        for peer in self._peers():
            with contextlib.suppress(RuntimeError):
                self.group.recv([torch.empty(1)], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))
