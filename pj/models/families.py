"""Everything that differs between model families. docs/models.md shows how to add one."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from pj.runtime import devices
from pj.samples import Pixels


def concat_pixels(images: Sequence[Pixels]) -> Pixels:
    keys = images[0] if images else ()
    return {key: torch.cat([image[key] for image in images]).to(devices.device()) for key in keys}


class Family:
    """A plain causal decoder: positions count tokens, and an image's features replace its placeholder tokens."""

    inherited: tuple[str, ...] = ()  # settings that are the language model's, where config.json leaves them out
    vllm_splits_tower = True  # over the ranks of a tensor-parallel engine

    def __init__(self, config: PretrainedConfig) -> None:
        self.config = config
        self.vision: Any = getattr(config, "vision_config", None)

    @property
    def patches_per_token(self) -> int:
        return 1

    def most_pixels(self, image_processor: Any) -> float:
        return math.inf

    def pixel_limit(self, image_processor: Any, max_pixels: int) -> dict[str, Any]:
        """The image processor's settings that enforce `max_pixels`. With none, images are scaled down before it."""
        return {}

    def pixels(self, processed: dict[str, Tensor]) -> Pixels:
        """Pick the tower's inputs from what the processor gives for one image."""
        return {"pixel_values": processed["pixel_values"].flatten(end_dim=-4)}  # [tiles, 3, side, side]

    def dummy_image(self) -> Pixels:
        side = self.vision.image_size
        return {"pixel_values": torch.ones(1, 3, *([side, side] if isinstance(side, int) else side))}

    def positions(self, length: int, start: int, image: Pixels | None) -> Tensor:
        """[axes, length] positions for a run of text or for one image's tokens."""
        return torch.arange(start, start + length)[None]

    def position_ids(self, positions: Tensor) -> Tensor:
        """[axes, B, T] -> what the text model takes."""
        return positions[0]

    def encode_images(self, model: PreTrainedModel, pixels: Pixels) -> list[Tensor]:
        """[image tokens, D] features: the input embeddings, then any that `layer_inputs` takes."""
        inputs = pixels | {"pixel_values": pixels["pixel_values"].to(model.lm_head.weight.dtype)}
        return [
            torch.cat([image.flatten(end_dim=-2) for image in model.model.get_image_features(**inputs).pooler_output])
        ]

    def layer_inputs(self, features: list[Tensor], is_image: Tensor) -> dict[str, Any]:
        return {}

    def encoded_image(self, features: Tensor, positions: Tensor) -> tuple[Tensor, Pixels]:
        """vLLM's `image_embeds` for a run of image tokens, and the image's other multimodal fields."""
        return features[None], {}

    def name_in_vllm(self, name: str) -> str:
        return name


class TextOnly(Family):
    def dummy_image(self) -> Pixels:
        return {}

    def encode_images(self, model: PreTrainedModel, pixels: Pixels) -> list[Tensor]:
        return []


class InternVL(Family):
    """An image's shape, and not its size, decides how many tiles it becomes."""

    inherited = ("tie_word_embeddings",)  # transformers' default would tie a head that the files hold apart
    vllm_splits_tower = False

    @property
    def patches_per_token(self) -> int:
        return round(self.config.downsample_ratio**-2)

    def most_pixels(self, image_processor: Any) -> float:
        return image_processor.max_patches * math.prod(self.vision.image_size)

    def pixel_limit(self, image_processor: Any, max_pixels: int) -> dict[str, Any]:
        return {
            "max_patches": min(image_processor.max_patches, max(1, max_pixels // math.prod(self.vision.image_size)))
        }


class LlavaOneVision(Family):
    """The model works out an image's tiles from its size. The smallest has one, and an overview."""

    def pixels(self, processed: dict[str, Tensor]) -> Pixels:
        return super().pixels(processed) | {"image_sizes": processed["image_sizes"]}

    def dummy_image(self) -> Pixels:
        side = self.vision.image_size
        size = min(self.config.image_grid_pinpoints, key=math.prod)
        tiles = torch.ones(1 + math.prod(size) // side**2, 3, side, side)
        return {"pixel_values": tiles, "image_sizes": torch.tensor([size])}

    def name_in_vllm(self, name: str) -> str:
        return name.replace("vision_tower.", "vision_tower.vision_model.")


class SmolVLM(Family):
    """The Idefics3 architecture. Every image is stretched to the longest edge, in whole tiles."""

    @property
    def patches_per_token(self) -> int:
        return self.config.scale_factor**2

    def most_pixels(self, image_processor: Any) -> float:
        return image_processor.size["longest_edge"] ** 2

    def pixel_limit(self, image_processor: Any, max_pixels: int) -> dict[str, Any]:
        tile = image_processor.max_image_size["longest_edge"]
        edge = min(image_processor.size["longest_edge"], tile * max(1, math.isqrt(max_pixels) // tile))
        return {
            "size": {"longest_edge": edge},
            "do_image_splitting": image_processor.do_image_splitting and edge > tile,
        }

    def dummy_image(self) -> Pixels:
        side = self.vision.patch_size * self.config.scale_factor
        return {"pixel_values": torch.ones(1, 3, side, side)}

    def encode_images(self, model: PreTrainedModel, pixels: Pixels) -> list[Tensor]:
        tiles = pixels["pixel_values"].to(model.lm_head.weight.dtype)  # none is padding, so no mask is needed
        features = model.model.connector(model.model.vision_model(tiles).last_hidden_state)
        return [rearrange(features, "tiles tokens D -> (tiles tokens) D")]


class Qwen(Family):
    """Qwen2.5-VL, Qwen3-VL and Qwen3.5: images keep their shape, and a position has three axes (time, row, column)."""

    @property
    def patches_per_token(self) -> int:
        return self.vision.spatial_merge_size**2

    def most_pixels(self, image_processor: Any) -> float:
        return image_processor.size["longest_edge"]  # despite their names, these edges are areas

    def pixel_limit(self, image_processor: Any, max_pixels: int) -> dict[str, Any]:
        return {
            "size": {edge: min(image_processor.size[edge], max_pixels) for edge in ("shortest_edge", "longest_edge")}
        }

    def pixels(self, processed: dict[str, Tensor]) -> Pixels:
        return {key: processed[key] for key in ("pixel_values", "image_grid_thw")}

    def dummy_image(self) -> Pixels:
        side = self.vision.spatial_merge_size
        patch = 3 * self.vision.temporal_patch_size * self.vision.patch_size**2
        return {"pixel_values": torch.ones(side * side, patch), "image_grid_thw": torch.tensor([[1, side, side]])}

    def positions(self, length: int, start: int, image: Pixels | None) -> Tensor:
        if image is None:
            return torch.arange(start, start + length).expand(3, -1)
        index = torch.arange(length)
        columns = int(image["image_grid_thw"][0, 2]) // self.vision.spatial_merge_size
        return start + torch.stack([torch.zeros_like(index), index // columns, index % columns])

    def position_ids(self, positions: Tensor) -> Tensor:
        return positions

    def encode_images(self, model: PreTrainedModel, pixels: Pixels) -> list[Tensor]:
        """Qwen3-VL also adds features to each of its first layers."""
        output = model.model.visual(pixels["pixel_values"], grid_thw=pixels["image_grid_thw"])
        return [output.pooler_output, *output.get("deepstack_features", [])]

    def layer_inputs(self, features: list[Tensor], is_image: Tensor) -> dict[str, Any]:
        return {"deepstack_visual_embeds": features, "visual_pos_masks": is_image} if features else {}

    def encoded_image(self, features: Tensor, positions: Tensor) -> tuple[Tensor, Pixels]:
        rows, columns = (positions[1:, -1] - positions[1:, 0] + 1) * self.vision.spatial_merge_size
        return features, {"image_grid_thw": torch.tensor([1, rows, columns])}


# By config.json's model_type. A decoder belongs here only if the packed row gives its log-probs: see docs/models.md.
TEXT_MODELS = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5_text")
FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "qwen3_5"], Qwen),
    **{"idefics3": SmolVLM, "internvl": InternVL, "llava_onevision": LlavaOneVision},
    **dict.fromkeys(TEXT_MODELS, TextOnly),
}


def family_of(config: PretrainedConfig) -> Family:
    return FAMILIES.get(config.model_type, Family)(config)


def why_unsupported(config: PretrainedConfig) -> str | None:
    """Why we can't run the model ourselves, for training or in the torch engine. None if we can."""
    text = config.get_text_config()
    if config.model_type not in FAMILIES:
        return f"its model_type is {config.model_type!r}"
    if FAMILIES[config.model_type] is not Qwen and text.model_type not in TEXT_MODELS:
        return f"its language model is {text.model_type!r}"
    layer_types = getattr(text, "layer_types", ["sliding_attention"])
    if getattr(text, "sliding_window", None) and "sliding_attention" in layer_types:
        return "it attends within a sliding window"
    return None


OLDER_NAMES = {  # transformers has moved these modules, but files and adapters keep their earlier names
    r"^language_model\.lm_head\.": "lm_head.",
    r"^language_model\.model\.|^model\.(?=layers\.|embed_tokens\.|norm\.)": "model.language_model.",
    r"^(?=visual\.|vision_tower\.|multi_modal_projector\.|image_newline)": "model.",
    r"^model\.vision_tower\.vision_model\.": "model.vision_tower.",
}


def name_in_memory(key: str, has_tower: bool = True) -> str:
    """A safetensors key -> the parameter's name."""
    renamings = OLDER_NAMES if has_tower else {r"^model\.language_model\.": "model."}
    for older, name in renamings.items():
        key = re.sub(older, name, key)
    return key
