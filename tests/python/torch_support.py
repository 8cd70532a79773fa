"""The tensors of `support`, for torch."""

import ml_dtypes
import numpy as np
import torch

from support import assert_written, bits, paged_call


def to_torch(value):
    if not isinstance(value, np.ndarray):
        return value
    raw = torch.from_numpy(value.view(f"i{value.itemsize}").copy())
    return raw.view(getattr(torch, value.dtype.name))


def torch_call(*arguments, **options):
    return {name: to_torch(value) for name, value in paged_call(*arguments, **options).items()}


def same_bits(tensor, array):
    return tensor.detach().view(torch.uint8).numpy().tobytes() == bits(array).tobytes()


def to_numpy(value):
    if not isinstance(value, torch.Tensor):
        return value
    name = str(value.dtype).removeprefix("torch.")
    raw = value.detach().view(getattr(torch, f"int{8 * value.itemsize}")).numpy()
    return raw.view(getattr(ml_dtypes, name, name))


def assert_tensors_written(call):
    assert_written({name: to_numpy(value) for name, value in call.items()})


def misalign(model):
    """Start each parameter at an odd address, as one mapped from a safetensors file may."""
    for parameter in model.parameters():
        memory = bytearray(
            b"-" + parameter.detach().contiguous().view(torch.uint8).numpy().tobytes()
        )
        parameter.data = torch.frombuffer(memory, dtype=parameter.dtype, offset=1).view(
            parameter.shape
        )
    return model
