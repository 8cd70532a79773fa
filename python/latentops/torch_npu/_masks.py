"""What `sparse_mode` and `atten_mask` mean to the fused attention operators."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentops.torch_npu._batch import Batch
from latentops.torch_npu._checks import one_of, refuse, tensor

DEFAULT_MASK, ALL_MASK, CAUSAL, BAND = 0, 1, 3, 4  # values of sparse_mode
_TRIANGLE = 2048  # In the causal modes, the vendor's kernels cut every mask from one of this size.
_TYPES = (torch.bool, torch.int8, torch.uint8)


class Mask(NamedTuple):
    causal: bool = False
    window: int | None = None
    hidden: Tensor | None = None  # [B, queries or more, keys or more], not 0 where a key is hidden


def _check_triangle(atten_mask: Tensor | None, mode: int) -> None:
    expected = f"the mask of sparse_mode {mode}: ones({_TRIANGLE}, {_TRIANGLE}).triu(1)"
    if atten_mask is None:
        refuse("atten_mask", expected, None)
    mask = tensor("atten_mask", atten_mask, dtypes=_TYPES)
    if mask.shape[-2:] != (_TRIANGLE, _TRIANGLE) or mask.numel() != _TRIANGLE**2:
        refuse("atten_mask", expected, mask)
    # The first row and column tell the whole, if every diagonal is constant. This copies nothing.
    mask = mask.reshape(_TRIANGLE, _TRIANGLE)
    if mask[:, 0].any() or not mask[0, 1:].all() or not torch.equal(mask[1:, 1:], mask[:-1, :-1]):
        refuse("atten_mask", expected, "other values")


def _whole(atten_mask: Tensor | None, batch: int, queries: int, keys: int, is_step: bool) -> Tensor:
    mask = given = tensor("atten_mask", atten_mask, dtypes=_TYPES)
    if mask.ndim == 2:
        mask = mask[:, None] if is_step else mask[None]
    elif mask.ndim == 4:
        mask = mask.squeeze(1)
    if (
        mask.ndim != 3
        or len(mask) not in (1, batch)
        or mask.shape[1] < queries
        or (mask.shape[2] < keys)
    ):
        refuse("atten_mask", f"shape [{batch} or 1, 1, {queries} or more, {keys} or more]", given)
    return mask.expand(batch, -1, -1)


def mask_of(
    atten_mask: Tensor | None,
    sparse_mode: int,
    pre_tokens: int,
    next_tokens: int,
    batch: Batch,
    is_packed: bool,
) -> Mask:
    """As on an NPU, only a band and a mask in mode 0 use `pre_tokens` and `next_tokens`."""
    one_of("sparse_mode", sparse_mode, (DEFAULT_MASK, ALL_MASK, CAUSAL, BAND))
    queries, keys = (int(each.max(initial=0)) for each in (batch.query_lens, batch.seq_lens))
    is_step = not is_packed and batch.tokens == len(batch.queries)  # S is 1
    if sparse_mode == CAUSAL:
        if atten_mask is not None or queries > 1:
            _check_triangle(atten_mask, sparse_mode)
        return Mask(causal=True)
    if sparse_mode == BAND:
        if is_step:
            refuse("sparse_mode", "no band where S is 1 (the vendor's may ignore it)", BAND)
        one_of("next_tokens", next_tokens, [0], "in a band")
        if pre_tokens < 0:
            refuse("pre_tokens", "0 or more", pre_tokens)
        _check_triangle(atten_mask, sparse_mode)
        return Mask(causal=True, window=min(pre_tokens, keys) + 1)
    if sparse_mode == DEFAULT_MASK and atten_mask is None:
        return Mask()
    if is_packed:
        refuse("sparse_mode", "3 or 4, to mask packed sequences with atten_mask", sparse_mode)
    if sparse_mode == DEFAULT_MASK and not is_step:
        reaches = (("pre_tokens", pre_tokens, queries - 1), ("next_tokens", next_tokens, keys - 1))
        for name, reach, least in reaches:
            if reach < least:
                refuse(name, f"{least} or more (a band beside a mask is not implemented)", reach)
    return Mask(hidden=_whole(atten_mask, len(batch.queries), queries, keys, is_step))
