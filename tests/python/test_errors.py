"""A refused call names its argument, and changes nothing."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import latentops as lo
from support import BF16, is_untouched, paged_call, sentinels

ONE = np.ones(1, np.float32)


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


def columns(first, last):
    rows = sentinels((4, 16, 1, 576), np.float16)
    return {"c_kv_cache": rows[..., :512], "k_cache": rows[..., first:last]}


def cache(width, dtype=np.float16):
    return sentinels((4, 16, 1, width), dtype)


WRITE_REFUSALS = [
    ({"kv": [1.0]}, TypeError, "kv: expected a tensor of fp16, bf16 or fp32, got list"),
    ({"kv": None}, TypeError, "kv: expected a tensor of .*, got no tensor"),
    ({"kv": zeros(8, 1, 1, 576, dtype=float)}, TypeError, "kv: .*got fp64"),
    ({"kv": zeros(8, 1, 1, 576, dtype=">f2")}, TypeError, "kv: .*got >f2"),
    ({"kv": zeros(8, 576)}, ValueError, r"kv: expected shape \[B, N, S, D\], got \[8, 576\]"),
    ({"kv": zeros(8, 1, 1, 575)}, ValueError, "kv: .*512 . 64.*got 575"),
    ({"kv": zeros(*[1] * 9)}, ValueError, "kv: expected at most 8 axes, got 9"),
    ({"gamma": zeros(511)}, ValueError, r"gamma: expected shape \[512\], got \[511\]"),
    ({"gamma": zeros(512, dtype=BF16)}, TypeError, "gamma: expected fp16 or fp32, got bf16"),
    ({"gamma": zeros(1025, dtype="u1")[1:].view("f2")}, ValueError, "gamma: .*multiple of 2"),
    ({"cos": zeros(5, 1, 1, 64)}, ValueError, r"cos: .*\[8, 1, 1, 64\].*got \[5, 1, 1, 64\]"),
    ({"sin": zeros(8, 1, 1, 32)}, ValueError, "sin: .*64.*got .*32"),
    ({"index": np.arange(9)}, ValueError, "index: expected 8 elements.*got 9"),
    ({"index": zeros(8)}, TypeError, "index: expected a tensor of int32 or int64, got fp16"),
    ({"index": np.arange(57, 65)}, IndexError, "index: .*below 64.*got 64 at position 7"),
    ({"index": np.arange(8) << 32}, IndexError, "index: .*got 4294967296 at position 1"),
    ({"k_cache": cache(64)[:3]}, ValueError, r"c_kv_cache: expected shape \[3, 16, 1, 512\]"),
    ({"k_cache": cache(64, np.float32)}, TypeError, "k_cache: expected fp16.*got fp32"),
    ({"k_cache": read_only(cache(64))}, ValueError, "k_cache: expected a writable tensor"),
    ({"k_cache": cache(128)[..., ::2]}, ValueError, "k_cache: expected a dense last axis"),
    ({"k_cache": as_strided(cache(64), strides=(0, 128, 0, 2))}, ValueError, "k_cache: .*overlap"),
    (columns(500, 564), ValueError, "c_kv_cache: expected no byte shared with k_cache"),
    (columns(512, 576) | {"cache_mode": "PA_NZ"}, ValueError, "k_cache: expected dense pages"),
    ({"k_cache": cache(64, np.int8)}, ValueError, "k_rope_scale: expected a scale"),
    ({"c_kv_scale": ONE}, ValueError, "c_kv_scale: expected none"),
    ({"c_kv_offset": ONE}, ValueError, "c_kv_offset: expected none without c_kv_scale"),
    (
        {"k_cache": cache(64, np.int8), "k_rope_scale": ONE.repeat(3)},
        ValueError,
        "k_rope_scale: expected 1 or 64 elements, got 3",
    ),
    ({"cache_mode": "paged"}, ValueError, 'cache_mode: expected "Norm".*got "paged"'),
    ({"cache_mode": 6}, ValueError, "cache_mode: .*got 6"),
    ({"cache_mode": 2**70}, ValueError, "cache_mode: .*beyond 64 bits"),
    ({"cache_mode": True}, TypeError, "cache_mode: .*got bool"),
    ({"cache_mode": "Norm"}, ValueError, "k_cache: .*for cache_mode Norm"),
    ({"rope": "neox"}, ValueError, 'rope: .*got "neox"'),
    ({"epsilon": -1e-5}, ValueError, "epsilon: .*got -1e-05"),
    ({"epsilon": float("nan")}, ValueError, "epsilon: .*got nan"),
    ({"epsilon": float("inf")}, ValueError, "epsilon: .*got inf"),
    ({"epsilon": "small"}, TypeError, "epsilon: expected a number"),
    ({"v": zeros(8, 1, 1, 512)}, ValueError, r"gamma: expected shape \[576\]"),
    ({"out": zeros(8)}, TypeError, "out: expected a pair"),
    ({"out": (zeros(8, 1, 1, 64), None)}, ValueError, "k_rope: .*unless is_output_kv"),
    ({"out": (zeros(8), None), "is_output_kv": True}, ValueError, "k_rope: expected shape"),
    (
        {"kv": np.broadcast_to(zeros(576), (2**20, 1, 2**20, 576))},
        ValueError,
        "kv: expected at most 268435456 tokens",
    ),
    (
        {"k_cache": as_strided(cache(64), (4, 16, 1, 64), (2**62, 128, 128, 2))},
        ValueError,
        r"k_cache: .*2\^56",
    ),
]


@pytest.mark.parametrize("refusal", WRITE_REFUSALS, ids=lambda refusal: refusal[2])
def test_the_fused_write_refuses(refusal):
    changes, error, message = refusal
    call = paged_call() | changes
    with pytest.raises(error, match=rf"^\[kv_rmsnorm_rope_cache\] {message}"):
        lo.kv_rmsnorm_rope_cache(**call)
    assert is_untouched(call["k_cache"][:1] if "2\\^56" in message else call["k_cache"])
    assert is_untouched(call["c_kv_cache"])


def test_an_input_inside_a_cache_is_refused():
    call = paged_call()
    call["gamma"] = call["c_kv_cache"][3, 15, 0]
    with pytest.raises(ValueError, match="c_kv_cache: expected no byte shared with gamma"):
        lo.kv_rmsnorm_rope_cache(**call)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rotary_coeff": 3}, ValueError, "rotary_coeff: .*got 3"),
        ({"rotary_coeff": 0}, ValueError, "rotary_coeff: .*got 0"),
        ({"rotary_coeff": 6}, ValueError, "rotary_coeff: .*divides .*64, got 6"),
        ({"rotary_coeff": 2.0}, TypeError, "rotary_coeff: expected an integer"),
        ({"precision_mode": 1}, ValueError, "precision_mode: expected 0, got 1"),
        ({"slot_mapping": np.array([0, 64])}, IndexError, "slot_mapping: .*got 64"),
        ({"slot_mapping": np.arange(3)}, ValueError, r"slot_mapping: .*\[2\], got \[3\]"),
        ({"key_cache": cache(512)}, ValueError, "key_cache: .*576.*got .*512"),
    ],
)
def test_norm_rope_reshape_refuses(changes, error, message):
    call = dict.fromkeys(["key_rope", "cos", "sin"], zeros(2, 64))
    call |= {"x": zeros(2, 1, 512), "gamma": zeros(512), "slot_mapping": np.arange(2)}
    call |= {"key_cache": cache(576)} | changes
    with pytest.raises(error, match=rf"^\[norm_rope_reshape\] {message}"):
        lo.norm_rope_reshape(**call)
    assert is_untouched(call["key_cache"])


def test_the_row_operators_refuse():
    x = zeros(2, 4)
    with pytest.raises(ValueError, match=r"^\[rms_norm\] out: expected no byte shared with x"):
        lo.rms_norm(x, zeros(4), out=x)
    with pytest.raises(TypeError, match=r"^\[rms_norm\] out: expected fp16, got fp32"):
        lo.rms_norm(x, zeros(4), out=zeros(2, 4, dtype=np.float32))
    with pytest.raises(ValueError, match=r"^\[rope\] x: expected a last axis of even size"):
        lo.rope(zeros(3), zeros(3), zeros(3))
    with pytest.raises(ValueError, match=r"^\[rope\] cos: .*got \[3, 4\]"):
        lo.rope(x, zeros(3, 4), x)
