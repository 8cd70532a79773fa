"""The metadata and the tensors of a GGUF file, or of a set of its shards."""

import re
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from latentops._models.stored import FLOATS_IN_FILES, Stored
from latentops._packed import Source
from latentops.transformers._checkpoints.checkpoint import refuse

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class _Reader(gguf.GGUFReader):
    """Reads an array as one list. An object for each item costs a vocabulary ten seconds."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, at = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if kind == gguf.GGUFValueType.STRING:
            items = []
            for _ in range(count):
                (size,) = struct.unpack_from("<Q", data, at)
                items.append(str(data[at + 8 : at + 8 + size], "utf-8", "replace"))
                at += 8 + size
        else:
            values = np.frombuffer(data, self.gguf_scalar_to_np[kind], count, at)
            items, at = values.tolist(), at + values.nbytes
        return at - orig_offs, [items], [0], [gguf.GGUFValueType.ARRAY]

    def metadata(self) -> dict[str, Any]:
        return {
            name: field.parts[-1] if isinstance(field.parts[-1], list) else field.contents()
            for name, field in self.fields.items()
        }


class GgufTensor(Stored):
    """It is read, not mapped: mapped pages would count as this process's memory."""

    def __init__(self, path: Path, tensor: gguf.ReaderTensor) -> None:
        self.name, self.shape = tensor.name, tuple(reversed(tensor.shape.tolist()))
        self.nbytes, self._type = tensor.n_bytes, tensor.tensor_type
        self.format = FLOATS_IN_FILES.get(self._type.name, self._type.name.lower())
        self._path, self._offset = path, tensor.data_offset

    def _bytes(self, matrix: int, rows: slice) -> torch.Tensor:
        values, size = gguf.GGML_QUANT_SIZES[self._type]
        row_bytes = self.shape[-1] // values * size
        first = matrix * (1, *self.shape)[-2] + rows.start
        data = torch.empty(rows.stop - rows.start, row_bytes, dtype=torch.uint8, device="cpu")
        with self._path.open("rb") as file:
            file.seek(self._offset + first * row_bytes)
            if file.readinto(data.numpy().data) != data.nbytes:
                refuse(self._path, f"all of {self.name}", "a file that ends before it")
        return data

    def floats(self, matrix: int, rows: slice) -> torch.Tensor:
        data = self._bytes(matrix, rows)
        if (dtype := _FLOAT_TYPES.get(self._type.name)) is not None:
            return data.view(dtype)
        try:
            return torch.from_numpy(gguf.dequantize(data.numpy(), self._type))
        except NotImplementedError:
            expected = "a type that the gguf package decodes"
            refuse(f"{self.name} in {self._path}", expected, self._type.name)

    def source(self, matrix: int, rows: slice) -> Source:
        return Source.of_blocks(self._bytes(matrix, rows), self._type.name)


def shard_names(name: str) -> list[str]:
    """Return the names of all the files in a set, from that of any."""
    if (match := _SHARD.fullmatch(name)) is None or not int(match[2]):
        return [name]
    return [f"{match[1]}-{n + 1:05}-of-{match[2]}.gguf" for n in range(int(match[2]))]


def _read(path: Path) -> tuple[dict[str, Any], list[GgufTensor]]:
    with path.open("rb") as file:
        if (magic := file.read(4)) != b"GGUF":
            refuse(path, "a GGUF file", f"one that starts with {magic + file.read(20)!r}")
    try:
        reader = _Reader(path)
        return reader.metadata(), [GgufTensor(path, tensor) for tensor in reader.tensors]
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            expected = "tensors of types that the gguf package knows, which a fork's own are not"
            refuse(path, expected, f"type {str(error).split()[0]}")
        got = f"a truncated or damaged one of {path.stat().st_size:,} bytes ({error})"
        refuse(path, "a whole GGUF file", got)


def read_gguf(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    paths = [path.with_name(name) for name in shard_names(path.name)]
    for number, each in enumerate(paths):
        if not each.is_file():
            refuse(each, f"shard {number + 1} of {len(paths)}", "no such file", FileNotFoundError)
    shards = [_read(each) for each in paths]
    metadata = shards[0][0]
    if (count := metadata.get("split.count") or 1) != len(paths):
        expected = f"{count} shards, with names that end as -00001-of-{count:05}.gguf"
        refuse(path, expected, len(paths))
    return metadata, {tensor.name: tensor for _, tensors in shards for tensor in tensors}
