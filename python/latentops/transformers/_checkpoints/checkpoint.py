"""What `load` asks of a checkpoint, whatever its files are."""

import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NoReturn

from latentops._models.stored import Stored, Weight

_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def refuse(
    where: object, expected: object, got: object, kind: type[Exception] = ValueError
) -> NoReturn:
    raise kind(f"[load] {where}: expected {expected}, got {got}")


class MissingTensorError(ValueError):
    pass


class Checkpoint(ABC):
    """Tensors are asked for by their names in transformers' model, and read later."""

    path: Path
    config: Any
    generation_config: Any

    @abstractmethod
    def find(self, name: str) -> Stored | None:
        """Return the tensor that is stored whole for a parameter."""

    @abstractmethod
    def experts(self, module: str, projection: str, shape: tuple[int, ...]) -> Weight:
        """Return every expert's "gate", "up" or "down", where `find` has no one tensor for them."""

    def name_as_in(self, model: Any) -> None:  # noqa: B027
        """Called before any tensor is asked for."""

    def finish(self, model: Any) -> None:
        model.generation_config = self.generation_config
        model.name_or_path = model.config.name_or_path = str(self.path)

    def halves(self, name: str, shape: tuple[int, ...]) -> tuple[Weight, Weight] | None:
        """Return the keys' and the values' part of a kv_b_proj that is stored in two."""
        return None

    @abstractmethod
    def check_nothing_is_left(self) -> None:
        """Called once every parameter has been asked for."""

    def spelling(self, name: str) -> str:
        """A parameter's name in the files."""
        return name

    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        if (stored := self.find(name)) is not None:
            return self.checked(stored, shape)
        if (match := _EXPERTS.fullmatch(name)) is None:
            refuse(self.path, f"a tensor {self.spelling(name)}", "none", MissingTensorError)
        if match[2] == "down":
            return self.experts(match[1], "down", shape)
        half = shape[0], shape[1] // 2, shape[2]
        gate, up = (self.experts(match[1], each, half).parts for each in ("gate", "up"))
        return Weight([part for pair in zip(gate, up, strict=True) for part in pair], shape)

    def checked(self, stored: Stored, shape: tuple[int, ...]) -> Weight:
        if stored.shape != tuple(shape):
            refuse(f"{stored.name} in {self.path}", f"shape {list(shape)}", list(stored.shape))
        return Weight(stored.matrices(), tuple(shape))
