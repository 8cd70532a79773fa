"""What test_distributed.py runs under torchrun. The expected values come from one process."""

import copy
import os
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import latentops as lo
from latentops.distributed import ShardedCache, merge_attention


def sharded_cache_matches_one_cache(format, dtype, group=None):
    torch.manual_seed(0)
    kv, q = torch.randn(2, 40, 144).to(dtype), torch.randn(2, 40, 3, 144).to(dtype)
    gamma, cos, sin = torch.rand(128), torch.randn(40, 16), torch.randn(40, 16)
    whole = lo.LatentCache.allocate(2, 40, 128, 16, format=format, like=kv)
    tables = cos.repeat(2, 1), sin.repeat(2, 1)
    lo.cache_write(whole, kv.flatten(0, 1), gamma, *tables, torch.arange(80))
    lengths, parts = torch.tensor([40, 40]), q.flatten(0, 1).split(128, dim=-1)
    expected = lo.mla_attention(
        *parts, whole, torch.tensor([[0], [1]]), lengths, scale=0.1, query_lens=lengths
    )

    cache = ShardedCache(128, 16, format=format, page_size=4, group=group)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    for new in torch.arange(40).split([3, 1, 1, 21, 1, 13]):  # At first only rank 0 holds tokens.
        cache.write(kv[:, new], gamma, cos[new], sin[new])
        assert cache.local_length == sum(j // 4 % ranks == rank for j in range(cache.length))
        got = cache.attend(*q[:, new].split(128, dim=-1), scale=0.1)
        for ours, theirs in zip(got, expected, strict=True):
            close = {"rtol": 0, "atol": 1e-5 if dtype == torch.float32 else 3e-2}
            torch.testing.assert_close(ours, theirs.unflatten(0, (2, 40))[:, new], **close)

    with pytest.raises(ValueError, match="gamma"):
        cache.write(kv[:, :9], gamma[:5], None, None)
    with pytest.raises(ValueError, match="kv: expected 2 sequences"):
        cache.write(kv[:1], None, None, None)
    with pytest.raises(ValueError, match="cos: expected shape"):
        cache.write(kv[:, :9], None, cos, sin)
    with pytest.raises(ValueError, match="expected the same on every rank"):
        cache.attend(*q[:, : 1 + rank].split(128, dim=-1), scale=0.1)
    assert cache.length == 40

    with torch.inference_mode():
        copied = copy.deepcopy(cache)
    for each in (cache, copied):
        each.write(kv[:, :9], gamma, cos[:9], sin[:9])
    last = q[:, :1].split(128, dim=-1)
    assert torch.equal(copied.attend(*last, scale=0.1)[0], cache.attend(*last, scale=0.1)[0])


def merging_gives_the_softmax_over_all_ranks():
    torch.manual_seed(0)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    scores, values = 50 * torch.randn(ranks, 5, 2), torch.randn(ranks, 5, 2, 7)
    scores[1] = -torch.inf
    out, lse = merge_attention(values[rank], scores[rank])
    torch.testing.assert_close(out, (scores.softmax(0)[..., None] * values).sum(0))
    torch.testing.assert_close(lse, scores.logsumexp(0))

    # FlashMLA marks an empty part with zeros and +inf.
    part = (0 * out, torch.full_like(lse, torch.inf)) if rank == 1 else (values[rank], scores[rank])
    torch.testing.assert_close(merge_attention(*part), (out, lse))


def patched_models_match_stock_ones():
    from latentops.transformers import patch
    from models import (
        CACHE,
        assert_close,
        assert_same_generation,
        generate,
        left_padded,
        small_model,
        stock_and_patched,
        tokens,
    )

    spread = {"group": dist.group.WORLD}
    for family in ("deepseek_v2", "longcat_flash", "mistral4"):
        stock, patched = stock_and_patched(family, options=spread)
        for options in (
            {"input_ids": tokens(1, 2)},  # At first only rank 0 holds tokens.
            left_padded(70, 3) | {"num_beams": 2},
            left_padded(5, 9) | {"do_sample": True},
            {"input_ids": tokens(1, 5).repeat(1, 3), "prompt_lookup_num_tokens": 4},
        ):
            assert_same_generation(generate(patched, **options), generate(stock, **options))

    ids = tokens(1, 49)
    cache = patched(ids[:, :48])[CACHE]
    assert cache.nbytes == 48 * 2 * 144 * 4 // dist.get_world_size()
    with pytest.raises(ValueError, match="seed all ranks alike"):
        patched(ids[:, 48:] + dist.get_rank(), **{CACHE: cache})
    with pytest.raises(IndexError):  # on every rank, which leaves the group usable
        patched(ids[:, 48:] + 1000, **{CACHE: cache})
    with pytest.raises(ValueError, match="a spread cache"):
        _ = cache.layers[0].keys
    got = patched(ids[:, 48:], **{CACHE: copy.deepcopy(cache)}).logits
    assert_close(got, stock(ids).logits[:, 48:])

    for length in (5, 300):
        cache = patched(tokens(1, length))[CACHE]
        with mock.patch.object(dist.ProcessGroup, "send", counting(sent := [])):
            patched(tokens(1, 1), **{CACHE: cache})
        layers, heads, value_dim = 2, 4, 32
        assert sum(sent) == (dist.get_world_size() - 1) * (8 + layers * heads * (value_dim + 1) * 4)

    with pytest.raises(ValueError, match="group: expected None for a model with sparse attention"):
        patch(small_model("deepseek_v32"), **spread)


def counting(sizes, send=dist.ProcessGroup.send):
    def counted(group, tensors, *args):
        sizes.append(tensors[0].nbytes)
        return send(group, tensors, *args)

    return counted


def a_rank_that_fails_in_a_layer_fails_the_others():
    from latentops.transformers import patch
    from models import small_model, tokens

    model, is_failing = patch(small_model(), group=dist.new_group()), dist.get_rank() == 1
    if is_failing:
        model.model.layers[1].input_layernorm.forward = mock.Mock(side_effect=MemoryError("full"))
    with pytest.raises((MemoryError, RuntimeError), match="full" if is_failing else "lost a peer"):
        model(tokens(1, 5))


def match():
    sharded_cache_matches_one_cache("fp32", torch.float32)
    sharded_cache_matches_one_cache("int8_tiled", torch.bfloat16)
    last_two = dist.new_group(range(dist.get_world_size())[-2:])
    if dist.get_rank() >= dist.get_world_size() - 2:
        sharded_cache_matches_one_cache("fp32", torch.float32, last_two)
    else:
        with pytest.raises(TypeError, match="group: expected a ProcessGroup that has this rank"):
            ShardedCache(group=last_two)
    merging_gives_the_softmax_over_all_ranks()
    patched_models_match_stock_ones()
    a_rank_that_fails_in_a_layer_fails_the_others()
    dist.barrier()


def die():
    """The last rank dies in mid-exchange: with three, rank 1 has heard from it and rank 0 has not.

    Rank 1 goes on to wait for rank 0. The survivors stay alive, so neither is freed by an exit.
    """
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    survivors = dist.new_group(range(last))
    cache, q = ShardedCache(8, 2, format="fp32"), torch.ones(1, 1, 1, 10)
    cache.write(q[0], None, None, None)
    cache.attend(q[..., :8], q[..., 8:], scale=1)
    if rank == last:
        gather = cache._ranks._gather

        def gather_from_some_and_die(*args):
            gather(*args)
            time.sleep(1)
            os._exit(0)  # With any other status, torchrun would end the survivors itself.

        cache._ranks._peers = lambda: range(1, last)
        cache._ranks._gather = gather_from_some_and_die
    with pytest.raises(RuntimeError, match=f"rank {rank} lost a peer"):
        cache.attend(q[..., :8], q[..., 8:], scale=1)
    dist.barrier(survivors)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with torch.no_grad():
        {"match": match, "die": die}[sys.argv[1]]()
    sys.stdout.write(f"rank {dist.get_rank()} is done\n")
    dist.destroy_process_group()
