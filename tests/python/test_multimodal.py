"""The families that come with towers, given images, by `patch` and by `load`."""

import copy

import pytest
import torch
import transformers

from latentops.transformers import load, patch
from models import (
    HAS_NEWER_FAMILIES,
    IMAGE,
    TOWERS,
    assert_close,
    assert_same_generation,
    generate,
    left_padded,
    model_class,
    small_model,
    tokens,
)

pytestmark = pytest.mark.skipif(not HAS_NEWER_FAMILIES, reason="needs transformers 5.26")

TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
ADAPTED = TOWER | {"adapter_out_dim": 64}
# Those whose language model also comes alone: its family, and the rest of the configuration.
WRAPPERS = {
    "dots3_note": (
        "dots3_note",
        {
            "vision_config": ADAPTED | {"adapter_in_dim": 32, "mlp_layer_types": ["dense"]},
            "audio_config": ADAPTED | {"downsample_hidden_size": 8, "adapter_input_size": 32},
        },
    ),
    "kimi_k25": (
        "deepseek_v3",
        {
            "vision_config": TOWER | {"pos_emb_height": 8, "pos_emb_width": 8},
            "projection_hidden_size": 32,
            "tie_word_embeddings": False,
        },
    ),
}
PATCHES = {"glm5_next": (1176,), "hy_v4_vl": (768,), "dots3_note": (588,), "kimi_k25": (3, 14, 14)}


def model_of(family):
    if family in TOWERS:
        return small_model(family)
    inner, rest = copy.deepcopy(WRAPPERS[family])
    text = small_model(inner)
    config = transformers.AutoConfig.for_model(
        family, text_config=text.config, image_token_id=IMAGE, **rest
    )
    model = model_class(config)(config).eval()
    model.get_decoder().load_state_dict(text.model.state_dict())
    return model


def with_images(family):
    """One a sequence: 4 x 6 patches, merged in fours. hy_v4_vl ends each row with a token."""
    call, count = left_padded(24, 17), 8 if family == "hy_v4_vl" else 6
    call["input_ids"][0, 4 : 4 + count] = call["input_ids"][1, 12 : 12 + count] = IMAGE
    if family == "mistral_large4":
        return call | {
            "pixel_values": torch.randn(2, 3, 64, 96),
            "image_sizes": torch.tensor([[64, 96]] * 2),
        }
    if family in ("glm5_next", "hy_v4_vl"):
        call["mm_token_type_ids"] = (call["input_ids"] == IMAGE).int()
    return call | {
        "pixel_values": torch.randn(48, *PATCHES[family]),
        "image_grid_thw": torch.tensor([[1, 4, 6]] * 2),
    }


@pytest.mark.parametrize("family", [*TOWERS, *WRAPPERS])
@torch.no_grad()
def test_images_give_the_same_tokens(tmp_path, family):
    stock = model_of(family)
    call = with_images(family) | {"max_new_tokens": 4}
    expected = generate(stock, **call)
    assert_same_generation(generate(patch(copy.deepcopy(stock)), **call), expected)
    stock.save_pretrained(tmp_path)
    if family == "kimi_k25":  # Its language model is loaded alone.
        assert_close(load(tmp_path)(tokens(1, 9)).logits, stock(tokens(1, 9)).logits)
    else:
        assert_same_generation(generate(load(tmp_path), **call), expected)
