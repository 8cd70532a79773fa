"""Two changes to vLLM's loader, for the tensors that are not packed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

import latentops as lo


def _read_in_place(method: Any, layer: Any) -> None:
    """For the layers that a model keeps from any scheme of quantisation, such as its routers."""
    layer.cpu_linear = lo.linear


def _check_loaded(model: Any, loaded: set[str]) -> None:
    """vLLM overlooks a missing router, head or embedding, and would serve uninitialised memory."""
    for name, parameter in model.named_parameters():
        # Packed weights' parameters are empty, and the cache's optional scales are scalars.
        if parameter.numel() > 1 and name not in loaded:
            raise ValueError(f"[latentops] {name}: expected a tensor in the checkpoint, got none")


@contextmanager
def loading_packed(served: Any) -> Iterator[None]:
    """`served` is the main model's configuration. A drafter may borrow tensors that it lacks."""
    stock = DefaultModelLoader.load_weights

    def load_weights(loader: Any, model: Any, model_config: Any) -> None:
        read = model.load_weights

        def read_and_check(weights: Any) -> Any:
            if (loaded := read(weights)) is not None and model_config is served:
                _check_loaded(model, loaded)
            return loaded

        with mock.patch.object(model, "load_weights", read_and_check):
            stock(loader, model, model_config)

    with (
        mock.patch.object(DefaultModelLoader, "load_weights", load_weights),
        mock.patch.object(UnquantizedLinearMethod, "process_weights_after_loading", _read_in_place),
    ):
        yield
