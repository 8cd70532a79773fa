"""A rank's share of a weight, from tensors in any order."""

import weakref

import pytest
import torch

from folders import SCHEMES
from latentops.vllm._shards import Cut, Shards

pytestmark = pytest.mark.short


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("scales_first", [False, True])
def test_each_rank_gets_its_share(scheme, axis, scales_first):
    torch.manual_seed(0)
    parts = {name: SCHEMES[scheme][0](0.1 * torch.randn(256, 256)) for name in ("gate", "up")}
    arrivals = [(name, f"weight{end}", x) for name in parts for end, x in parts[name][0].items()]
    arrivals = [each for each in arrivals if each[1] != "weight_shape"][
        :: -1 if scales_first else 1
    ]
    for rank in range(2):
        expected = torch.cat([values.chunk(2, axis)[rank] for _, values in parts.values()])
        rows = dict.fromkeys(parts, len(expected) // 2)
        shards = Shards("mlp", rows, tuple(expected.shape), Cut(axis, rank, 2), None)
        *earlier, weight = (shards.add(*each) for each in arrivals)
        assert earlier == [None] * 3
        got = weight.packed(weight.format_for(None)).unpack()
        torch.testing.assert_close(got, expected, rtol=1e-6, atol=0)


def test_a_cut_inside_a_block_of_fp8_is_refused():
    tensors, _ = SCHEMES["fp8_block"][0](torch.randn(128, 448))
    shards = Shards("down", {"down": 128}, (128, 224), Cut(1, 0, 2), None)
    shards.add("down", "weight", tensors[""])
    with pytest.raises(ValueError, match="--tensor-parallel-size: expected one that cuts down"):
        shards.add("down", "weight_scale_inv", tensors["_scale_inv"])


def test_no_floats_outlive_their_weight():
    shards = Shards("o", {"o": 32}, (32, 32), Cut(0, 0, 1), None)
    weight = shards.add("o", "weight", torch.ones(32, 32))
    held = weakref.ref(weight.parts[0].stored)
    del weight
    assert held() is None
    with pytest.raises(ValueError, match="each tensor once"):
        shards.add("o", "weight", torch.ones(32, 32))
