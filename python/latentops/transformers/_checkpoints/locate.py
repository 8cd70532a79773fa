"""Finds a model's files: a .gguf file, or a folder with a config.json."""

import os
import re
from pathlib import Path

import huggingface_hub

from latentops.transformers._checkpoints.checkpoint import refuse

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*(?:/[\w.-]+)?)(?:/(?P<file>.+\.gguf))?")
_NOT_FOUND = "a .gguf file, a folder, or a name on the hub"


def locate(name: str | os.PathLike[str], patterns: list[str]) -> Path:
    """`patterns` say which files of a repository on the hub are needed."""
    if not isinstance(name, str | os.PathLike):
        refuse("name_or_path", _NOT_FOUND, type(name).__name__, TypeError)
    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        return _only_gguf(path)
    if path.suffix == ".safetensors":
        refuse(name, "the folder that has the model's config.json", "a single safetensors file")
    if path.exists():
        return path
    match = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if (
        match is None
        or (path.suffix == ".gguf" and "/" not in match["repository"])
        or match["repository"].endswith(".gguf")
    ):
        refuse(name, _NOT_FOUND, "no such file", FileNotFoundError)
    if file := match["file"]:
        from latentops.transformers._checkpoints.gguf_file import shard_names

        patterns = shard_names(file)
    try:
        folder = Path(
            huggingface_hub.snapshot_download(match["repository"], allow_patterns=patterns)
        )
    except OSError as error:
        refuse(name, _NOT_FOUND, f"no such file, and from the hub: {error}", FileNotFoundError)
    if not (folder / (file or "config.json")).is_file():
        expected = f"a repository with a config.json, or {match['repository']}/<its file>.gguf"
        refuse(name, expected, "neither", FileNotFoundError)
    return folder / (file or "")


def _only_gguf(folder: Path) -> Path:
    names = sorted(each.name for each in folder.glob("*.gguf"))
    if len({re.sub(r"-\d{5}-of-\d{5}", "", name) for name in names}) != 1:
        expected = "a folder with a config.json, or with one model's .gguf files"
        refuse(folder, expected, ", ".join(names) or "neither", FileNotFoundError)
    return folder / names[0]
