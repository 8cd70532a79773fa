"""Edits a saved model's folder, and quantises it as published checkpoints are."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change({k: v.clone() for k, v in load_file(path).items()}), path, {"format": "pt"})


def fp8(weight, block=128, powers_of_two=False):
    """Scales that differ a hundredfold show a block of the wrong size."""
    rows, columns = weight.shape
    scales = 10 ** (-4 + 2 * torch.rand(-(-rows // block), -(-columns // block)))
    scales = scales.log2().ceil().exp2() if powers_of_two else scales
    spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :columns]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {
        "": codes,
        "_scale_inv": scales.squeeze() if block > 128 else scales,
    }, codes.float() * spread


def int4(weight, group=32):
    scales = (weight.unflatten(1, (-1, group)).abs().amax(-1) / 7).bfloat16()
    spread = scales.float().repeat_interleave(group, 1)
    codes = (weight / spread).round().clamp(-8, 7)
    nibbles = (codes + 8).to(torch.uint8)
    packed = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32)
    return {
        "_packed": packed,
        "_scale": scales,
        "_shape": torch.tensor(weight.shape),
    }, codes * spread


def mxfp4(weight):
    exponents = (weight.unflatten(1, (-1, 32)).abs().amax(-1) / 6).log2().ceil()
    spread = exponents.exp2().repeat_interleave(32, 1)
    nibbles = ((weight / spread)[..., None] - E2M1).abs().argmin(-1)
    packed = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).to(torch.uint8)
    return {"_packed": packed, "_scale": (exponents + 127).to(torch.uint8)}, E2M1[nibbles] * spread


def compressed(format, **weights):
    weights = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
SCHEMES = {
    "fp8_block": (fp8, FP8 | {"weight_block_size": [128, 128]}),
    "fp8_block, one scale": (lambda w: fp8(w, 4096), FP8),
    "int4_g32": (int4, compressed("pack-quantized", type="int")),
    "int4_g32, wider": (
        lambda w: int4(w, 64),
        compressed("pack-quantized", type="int", group_size=64),
    ),
    "mxfp4": (mxfp4, compressed("mxfp4-pack-quantized", type="float")),
}


def quantise_folder(folder, scheme):
    """Leave a quantised checkpoint, and return transformers' model of its decoded weights."""
    quantise, settings = SCHEMES[scheme]
    tensors = load_file(folder / "model.safetensors")
    names = [name for name in tensors if "_proj" in name or "indexer.w" in name]
    results = {name: quantise(tensors[name]) for name in names if "weights_proj" not in name}
    edit_tensors(folder, lambda old: old | {name: result[1] for name, result in results.items()})
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    stock.load_state_dict({k: v.clone() for k, v in stock.state_dict().items()}, assign=True)
    parts = {name + end: x for name, result in results.items() for end, x in result[0].items()}
    edit_tensors(folder, lambda old: {k: v for k, v in old.items() if k not in results} | parts)
    edit_config(folder, quantization_config=settings)
    return stock
