"""PackedWeight: that repacking loses nothing, its pickles, and its errors."""

import copy
import hashlib
import pickle
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

import latentops as lo
from weight_cases import (
    GGUF,
    SOURCES,
    TYPES,
    from_gguf,
    gguf_type,
    random_blocks,
    random_weight,
    same_bits,
    step_of,
)

Packed = lo.PackedWeight


@pytest.mark.parametrize("source", SOURCES)
def test_unpacking_gives_the_source(isa, source):
    random = np.random.default_rng(0)
    step = step_of(source)
    for shape in ((1, step), (3, 17, 301 // step * step), (576, 777 // step * step)):
        weight = random_weight(random, source, shape)
        assert (weight.packed.shape, weight.packed.format) == (shape, source.split()[0])
        np.testing.assert_array_equal(weight.packed.unpack(), weight.values, strict=True)


@pytest.mark.parametrize("source", GGUF)
def test_any_bytes_unpack_as_gguf_decodes_them(isa, source):
    random = np.random.default_rng(1)
    shape = random_blocks(random, source, (512, 1024)).shape
    weight = from_gguf(source, random.integers(0, 256, shape, np.uint8))
    np.testing.assert_array_equal(weight.packed.unpack(), weight.values)


@pytest.mark.parametrize("source", SOURCES)
def test_it_is_about_as_small_as_its_source(source):
    weight = random_weight(np.random.default_rng(2), source, (2, 128, 512))
    assert weight.source_bytes * 0.99 <= weight.packed.nbytes <= weight.source_bytes * 1.03


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
@pytest.mark.parametrize("dtype", TYPES.values())
def test_rounding_is_that_of_gguf(format, dtype):
    random = np.random.default_rng(3)
    values = random.normal(size=(300, 640)) * 10 ** random.uniform(-9, 3, (300, 1))
    values[0] = 0
    values[1:40] = random.integers(-254, 255, (39, 640)) / 2  # ties, and equal magnitudes
    values[1:40, 5::32] = 127
    values = values.astype(dtype)
    kind = gguf_type(format)
    expected = gguf.dequantize(gguf.quantize(values.astype(np.float32), kind), kind)
    for given in (values, np.asfortranarray(values)):
        np.testing.assert_array_equal(Packed.pack(given, format).unpack(), expected)


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_value_that_cannot_be_held_spoils_its_block(format, bad):
    values = np.ones((2, 64), np.float32)
    values[1, 40] = bad
    is_finite = np.isfinite(Packed.pack(values, format).unpack()).reshape(4, 32)
    assert is_finite.sum(1).tolist() == [32, 32, 32, 0]


@pytest.mark.parametrize("format", TYPES)
def test_floats_are_rounded_to_the_format(format):
    values = np.random.default_rng(4).normal(size=(20, 301)).astype(np.float32)
    expected = values.astype(TYPES[format]).astype(np.float32)
    np.testing.assert_array_equal(Packed.pack(values, format).unpack(), expected)


def test_torch_tensors_as_checkpoints_hold_them():
    layer = torch.nn.Linear(64, 40, dtype=torch.bfloat16)
    packed = Packed.pack(layer.weight)
    assert packed.format == "bf16"
    assert torch.equal(packed.unpack(), layer.weight.float())
    unaligned = torch.frombuffer(bytearray(1 + 256), dtype=torch.float32, offset=1).view(2, 32)
    assert not Packed.pack(unaligned).unpack().any()

    powers = torch.tensor([[126, 129]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    fp8 = Packed.from_scaled(torch.ones(1, 256).to(torch.float8_e4m3fn), powers, "fp8_block")
    assert fp8.unpack()[0, ::128].tolist() == [0.5, 4]
    fp4 = Packed.from_scaled(
        torch.full((1, 32), 0x72, dtype=torch.int8).view(torch.float4_e2m1fn_x2), powers, "mxfp4"
    )
    assert fp4.unpack()[0, 30:34].tolist() == [0.5, 3, 4, 24]


def test_every_tensor_of_a_gguf_file(tmp_path):
    values = np.random.default_rng(8).normal(size=(2, 20, 64)).astype(np.float32)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "deepseek2")
    for name in ("f32", "f16", "bf16", "q8_0", "q5_0", "mxfp4"):
        writer.add_tensor(name, gguf.quantize(values, gguf_type(name)), raw_dtype=gguf_type(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors:
        packed = Packed.from_blocks(tensor.data, tensor.tensor_type.name)
        np.testing.assert_array_equal(
            packed.unpack(), gguf.dequantize(tensor.data, tensor.tensor_type)
        )


def test_a_source_may_have_any_strides():
    random = np.random.default_rng(7)
    blocks = random_blocks(random, "q5_k", (20, 512)).reshape(20, -1)
    values, scales = random.integers(0, 2**31, (20, 72), np.int32), np.ones((20, 18), np.float16)
    for make, sources, format in (
        (Packed.from_blocks, [blocks], "q5_k"),
        (Packed.from_scaled, [values, scales], "int4_g32"),
    ):
        strided = make(*map(np.asfortranarray, sources), format)
        assert same_bits(strided.unpack(), make(*sources, format).unpack())


def test_packing_makes_no_float_copy():
    blocks = random_blocks(np.random.default_rng(5), "q4_k", (1024, 1024)).reshape(1024, -1)
    tracemalloc.start()
    packed = Packed.from_blocks(blocks, "Q4_K")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * packed.nbytes


@pytest.mark.parametrize("source", SOURCES)
def test_a_pickle_opens_on_every_instruction_set(isa, source):
    lo.set_max_isa("portable")
    weight = random_weight(np.random.default_rng(6), source, (2, 20, 256))
    saved = pickle.dumps(weight.packed)
    lo.set_max_isa(isa)
    opened = pickle.loads(saved)
    assert (opened.shape, opened.format) == (weight.packed.shape, weight.packed.format)
    assert same_bits(opened.unpack(), weight.packed.unpack())
    assert (
        pickle.dumps(random_weight(np.random.default_rng(6), source, (2, 20, 256)).packed) == saved
    )
    assert copy.deepcopy(opened) is opened


def test_the_stored_layout_has_not_changed():
    """Users keep these bytes. If this fails, raise the pickle's version and write a migration."""
    pattern = (np.arange(20 * 1024, dtype=np.uint32) * 2654435761 >> 11).astype(np.uint8)
    rows = pattern.reshape(20, -1)
    floats = rows[:, :75].astype(np.float32) - 100
    weights = [Packed.pack(floats, format) for format in TYPES]
    for format in GGUF:
        weights.append(
            Packed.from_blocks(rows[:, : 2 * gguf.GGML_QUANT_SIZES[gguf_type(format)][1]], format)
        )
    for dtype in TYPES.values():
        weights.append(
            Packed.from_scaled(rows[:, :32].view(np.int32), floats[:, :2].astype(dtype), "int4_g32")
        )
    weights.append(
        Packed.from_scaled(rows[:, :200].view(ml_dtypes.float8_e4m3fn), floats[:1, :2], "fp8_block")
    )
    digest = hashlib.sha256(b"".join(each.arguments(rows)[0].tobytes() for each in weights))
    assert digest.hexdigest()[:16] == "d29158bc5fc2beb3"


def _with_a_flipped_bit(data):
    data = data.copy()
    data[0, 1, 5] ^= 4
    return data


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("data", _with_a_flipped_bit, "damaged"),
        ("data", lambda data: data[:, :1], "damaged"),
        ("data", lambda data: data.reshape(2, 1, -1), "damaged"),
        ("data", lambda data: None, "damaged"),
        ("format", lambda _: "int4_g32", "damaged"),
        ("shape", lambda _: (31, 64), "damaged"),
        ("version", lambda _: 0, "damaged"),
        ("version", lambda _: 2, "needs a newer latentops"),
    ],
)
def test_a_damaged_pickle_is_refused(field, change, message):
    state = Packed.pack(np.ones((32, 64), np.float32), "q4_0").__getstate__()
    with pytest.raises(ValueError, match=message):
        Packed.__new__(Packed).__setstate__(state | {field: change(state[field])})


FLOATS, BYTES = np.ones((4, 48), np.float32), np.zeros((4, 48), np.uint8)
FP8 = np.zeros((576, 256), ml_dtypes.float8_e4m3fn)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: Packed(FLOATS), TypeError, "pack, from_blocks or from_scaled"),
        (lambda: Packed.pack(FLOATS, "q3_k"), ValueError, 'format: expected "fp32", .* got "q3_k"'),
        (lambda: Packed.pack(FLOATS, "q4_k"), ValueError, 'format: expected .* or "q4_0"'),
        (
            lambda: Packed.pack(FLOATS, "q8_0"),
            ValueError,
            "weight: .* multiple of 32 for q8_0, got 48",
        ),
        (lambda: Packed.pack(FLOATS[0]), ValueError, "weight: expected 2 axes"),
        (lambda: Packed.pack(torch.eye(2).to_sparse()), TypeError, "expected a strided tensor"),
        (lambda: Packed.from_blocks(BYTES[:, :3], "F16"), ValueError, "whole fp16 values"),
        (lambda: Packed.from_scaled(BYTES, BYTES, "int4_g32"), TypeError, "bf16, fp16 or fp32"),
        (lambda: Packed.pack(BYTES), TypeError, "weight: expected a tensor of fp16"),
        (lambda: Packed.pack([[1.0]]), TypeError, "weight: expected a NumPy array or a torch"),
        (lambda: Packed.pack(torch.ones(4, 4, device="meta")), TypeError, "expected device cpu"),
        (lambda: Packed.pack(np.broadcast_to(FLOATS[0, 0], (2**25, 1))), ValueError, "at most"),
        (lambda: Packed.from_blocks(BYTES, "q4_0"), ValueError, "blocks: .* of 18 bytes each"),
        (lambda: Packed.from_blocks(BYTES.T[:, :0], "fp16"), ValueError, "format: expected"),
        (
            lambda: Packed.from_blocks(FLOATS, "q4_0"),
            TypeError,
            "blocks: expected a tensor of uint8",
        ),
        (
            lambda: Packed.from_scaled(FP8, FLOATS[:, :2], "fp8_block"),
            ValueError,
            r"scales: .*\[5, 2\]",
        ),
        (lambda: Packed.from_scaled(BYTES, FLOATS, "fp8_block"), TypeError, "values: expected fp8"),
        (
            lambda: Packed.from_scaled(BYTES, FLOATS[:, :3], "mxfp4"),
            TypeError,
            "scales: expected uint8",
        ),
        (lambda: Packed.from_scaled(BYTES[:, :8], BYTES, "mxfp4"), ValueError, "multiple of 32"),
        (
            lambda: Packed.from_scaled(BYTES, FLOATS, "int4_g32"),
            TypeError,
            "values: expected int32",
        ),
    ],
)
def test_bad_sources_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
