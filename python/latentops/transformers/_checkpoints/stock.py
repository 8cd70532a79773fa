"""For a model without MLA whose tensors only transformers can name: it loads them, in floats."""

from pathlib import Path
from typing import Any

import torch
import transformers

from latentops.transformers._checkpoints.checkpoint import refuse
from latentops.transformers._checkpoints.fill import check_memory, empty_model


def stock_model(path: Path, stored_values: int, dtype: torch.dtype) -> Any:
    """transformers would make up any tensor that the files lack, and at any size."""
    folder = path if path.is_dir() else path.parent
    options = {"trust_remote_code": False} | ({} if path.is_dir() else {"gguf_file": path.name})
    auto_config: Any = transformers.AutoConfig
    try:
        config = auto_config.from_pretrained(folder, **options)
    except ValueError as error:
        refuse(path, "a model with MLA, or one that transformers reads", f"another ({error})")
    values = empty_model(config, dtype).num_parameters()
    if stored_values < values / 2:  # Otherwise transformers' report will name a missing tensor.
        refuse(path, f"the {values:,} weights of its model", f"{stored_values:,}")
    check_memory(path, values * dtype.itemsize)
    auto: Any = transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        refuse(path, f"a tensor {missing[0]}", "none")
    return model.requires_grad_(False)
