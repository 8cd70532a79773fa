"""A folder of safetensors: floats, block fp8, MXFP4, and compressed-tensors' int4."""

import json
import math
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError, safe_open

from latentops._models.scaled import KNOWN_SCHEMES, Scaled, is_known_scheme
from latentops._models.stored import FLOATS_IN_FILES, InMemory, Stored, Weight
from latentops.transformers._checkpoints.checkpoint import Checkpoint, refuse
from latentops.transformers._checkpoints.renaming import Renaming
from latentops.transformers._families import FAMILIES, family_named

_ALIASES = {"kimi_k2": "deepseek_v3"}
_OTHER_TOWERS = re.compile("vision|visual|audio|projector")
_NEVER_READ = re.compile(r"(inv_freq|weight_shape|input_scale|activation_scale)$|mtp")


class _Entry(NamedTuple):
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"

    def whole(self) -> Any:
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.name)

    def read(self, matrix: int = 0, rows: slice = slice(None)) -> Any:
        """The file is closed each time, or its mapped pages would count as our memory."""
        with safe_open(self.path, "pt") as file:
            if len(self.shape) < 2:
                return torch.atleast_2d(file.get_tensor(self.name))
            return file.get_slice(self.name)[(matrix, rows)[3 - len(self.shape) :]]


class _Floats(Stored):
    def __init__(self, entry: _Entry) -> None:
        self.name, self.shape, self._entry = entry.name, entry.shape, entry
        self.format = FLOATS_IN_FILES.get(entry.dtype, entry.dtype.lower())
        self.nbytes = math.prod(self.shape) * (4 if self.format == "fp32" else 2)

    def floats(self, matrix: int, rows: slice) -> torch.Tensor:
        return torch.as_tensor(self._entry.read(matrix, rows))


class _Kernels(Stored):
    """A convolution's weight, or the like: thousands of small matrices, so read as one."""

    def __init__(self, name: str, shape: tuple[int, ...], read: Callable[[], torch.Tensor]) -> None:
        self.name, self.shape, self._read = name, (math.prod(shape[:-1]), shape[-1]), read
        self.format, self.nbytes = "fp32", 4 * math.prod(shape)

    def floats(self, matrix: int, rows: slice) -> torch.Tensor:
        return self._read().flatten(0, -2)[rows]


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        refuse(path, "a file", "none", FileNotFoundError)
    except ValueError as error:
        refuse(path, "JSON", f"a file that is not ({error})")
    if not isinstance(fields, dict):
        refuse(path, "a JSON object", type(fields).__name__)
    return fields


def _entries_in(path: Path) -> dict[str, _Entry]:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: _Entry(path, name, each.get_dtype(), tuple(each.get_shape()))
                for name, each in slices.items()
            }
    except SafetensorError as error:
        got = f"a truncated or foreign one of {path.stat().st_size:,} bytes ({error})"
        refuse(path, "a whole safetensors file", got)


def _entries_of(folder: Path) -> dict[str, _Entry]:
    index = folder / "model.safetensors.index.json"
    if index.is_file() and not (folder / "model.safetensors").is_file():
        names = sorted(set(read_json(index).get("weight_map", {}).values()))
    else:
        names = ["model.safetensors"]
    for name in names:
        if not (folder / name).is_file():
            refuse(folder / name, "a file of the model's weights", "none", FileNotFoundError)
    return {key: entry for name in names for key, entry in _entries_in(folder / name).items()}


def read_config(folder: Path) -> tuple[Any, Mapping[str, Any] | None]:
    """Return transformers' configuration, and apart from it the scheme of quantisation.

    Of a multimodal model whose language model is one of the families by itself, it is that one's.
    """
    fields = read_json(folder / "config.json")
    scheme = fields.pop("quantization_config", None)
    text: Any = fields.get("text_config") or {}
    if _ALIASES.get(kind := text.get("model_type"), kind) in FAMILIES:
        scheme, fields = text.pop("quantization_config", scheme), text
    kind = fields.pop("model_type", None)
    if (kind := _ALIASES.get(kind, kind)) not in transformers.CONFIG_MAPPING:
        refuse(folder / "config.json", "a model_type that transformers has", repr(kind))
    for name in ("auto_map", "architectures"):  # They name code that came with the checkpoint.
        fields.pop(name, None)
    return transformers.CONFIG_MAPPING[kind].from_dict(fields), scheme


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.config, scheme = read_config(folder)
        if scheme and not is_known_scheme(scheme):
            where = f"quantization_config in {folder / 'config.json'}"
            refuse(where, KNOWN_SCHEMES, f"{json.dumps(scheme):.300}")
        self.is_quantised = bool(scheme)
        generation = folder / "generation_config.json"
        self.generation_config = (
            transformers.GenerationConfig.from_dict(read_json(generation))
            if generation.is_file()
            else transformers.GenerationConfig.from_model_config(self.config)
        )
        self._entries = _entries_of(folder)
        self.values = sum(math.prod(each.shape) for each in self._entries.values())
        self._converted: dict[str, torch.Tensor] = {}
        if family_named(self.config.model_type) and not self.config.sub_configs:
            # transformers saves Kimi K2.5's layers as "blocks", which is what its vision tower has.
            self._entries = {
                name.replace("language_model.", "", 1).replace(
                    "model.blocks.", "model.layers."
                ): each
                for name, each in self._entries.items()
                if not _OTHER_TOWERS.search(name)
            }
        self._left = set(self._entries)

    def name_as_in(self, model: Any) -> None:
        if family_named(self.config.model_type) is None:
            return
        renaming = Renaming(model)
        self._entries = {renaming.renamed(name): each for name, each in self._entries.items()}
        self._converted = renaming.converted(
            list(self._entries), lambda name: self._entries.pop(name).whole()
        )
        self._left = set(self._entries)

    def check_nothing_is_left(self) -> None:
        """Warn, as transformers does. Layers past the last only draft tokens."""
        layers = getattr(self.config.get_text_config(), "num_hidden_layers", 0)
        numbers = {name: re.search(r"layers\.(\d+)\.", name) for name in sorted(self._left)}
        left = [name for name, n in numbers.items() if n is None or int(n[1]) < layers]
        if left := [name for name in left if not _NEVER_READ.search(name)]:
            warnings.warn(
                f"{len(left)} tensors in {self.path}, such as {left[0]}, have no place in the model"
                " that its config.json describes, and are left out",
                stacklevel=6,
            )

    def _take(self, name: str) -> _Entry | None:
        self._left.discard(name)
        return self._entries.get(name)

    def find(self, name: str) -> Stored | None:
        get = self._take
        if name in self._converted:
            return InMemory(name, self._converted[name])
        if (packed := get(f"{name}_packed")) and (scales := get(f"{name}_scale")):
            is_int4 = packed.dtype == "I32"
            return Scaled(packed, scales, *(("int4_g32", 8) if is_int4 else ("mxfp4", 2)))
        if (entry := get(name)) is None:
            return None
        if entry.dtype in ("F8_E4M3", "I8", "U8"):
            # The last two spellings are DeepSeek V4's and Mistral's.
            module = name.removesuffix("weight")
            names = f"{name}_scale_inv", f"{name}_scale", f"{module}scale", f"{module}qscale_weight"
            scales = next(filter(None, map(get, names)), None)
            if entry.dtype == "F8_E4M3":
                if scales is None:
                    refuse(self.path, f"a tensor {name}_scale_inv", "none")
                return Scaled(entry, scales, "fp8_block", 1)
            if scales is not None and scales.dtype in ("F8_E8M0", "U8"):
                return Scaled(entry, scales, "mxfp4", 2)
        is_table = name.endswith("tid2eid")  # of each token's experts, in DeepSeek V4
        if (
            entry.dtype not in FLOATS_IN_FILES
            and not is_table
            and len(entry.shape) > 1
            and self.is_quantised
        ):
            refuse(f"{name} in {entry.path}", "floats or fp8", entry.dtype)
        return _Floats(entry)

    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        whole = super().weight(name, shape)
        if len(shape) < 3 or ".experts." in name:
            return whole
        tensor = self._converted.get(name)
        read = self._entries[name].whole if tensor is None else lambda: tensor
        return Weight(_Kernels(name, shape, read).matrices(), shape)

    def experts(self, module: str, projection: str, shape: tuple[int, ...]) -> Weight:
        names = (f"{module}.{number}.{projection}_proj.weight" for number in range(shape[0]))
        return Weight(
            [part for name in names for part in self.weight(name, shape[1:]).parts], shape
        )
