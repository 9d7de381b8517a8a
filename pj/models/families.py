"""Everything that differs between model families. To support another, add a class with these methods."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from pj.runtime import devices

Pixels = dict[str, Tensor]  # a vision tower's inputs; several images are concatenated along dimension 0


def concat_pixels(images: Sequence[Pixels]) -> Pixels:
    keys = images[0] if images else ()
    return {key: torch.cat([image[key] for image in images]).to(devices.device()) for key in keys}


class Qwen:
    """Qwen2.5-VL and Qwen3-VL: images keep their shape, and a position has three axes (time, row, column)."""

    def __init__(self, config: PretrainedConfig) -> None:
        self.vision = config.vision_config
        self.patches_per_token = self.vision.spatial_merge_size**2

    def most_pixels(self, image_processor: Any) -> int:
        return image_processor.size["longest_edge"]

    def pixel_limit(self, image_processor: Any, max_pixels: int) -> dict[str, Any]:
        """The image processor's settings that enforce `max_pixels`. Despite their names, these edges are areas."""
        return {
            "size": {edge: min(image_processor.size[edge], max_pixels) for edge in ("shortest_edge", "longest_edge")}
        }

    def pixels(self, processed: dict[str, Tensor]) -> Pixels:
        return {key: processed[key] for key in ("pixel_values", "image_grid_thw")}

    def dummy_image(self) -> Pixels:
        side, patch = self.vision.spatial_merge_size, 3 * self.vision.temporal_patch_size * self.vision.patch_size**2
        return {"pixel_values": torch.ones(side * side, patch), "image_grid_thw": torch.tensor([[1, side, side]])}

    def positions(self, length: int, start: int, image: Pixels | None) -> Tensor:
        """[3, length] positions for a run of text or for one image's tokens."""
        if image is None:
            return torch.arange(start, start + length).expand(3, -1)
        index, columns = torch.arange(length), int(image["image_grid_thw"][0, 2]) // self.vision.spatial_merge_size
        return start + torch.stack([torch.zeros_like(index), index // columns, index % columns])

    def position_ids(self, positions: Tensor) -> Tensor:
        """[3, B, T] -> what the text model takes."""
        return positions

    def encode_images(self, model: PreTrainedModel, pixels: Pixels) -> list[Tensor]:
        """[image tokens, D] features: the input embeddings, then what Qwen3-VL adds to each of its first layers."""
        output = model.model.visual(pixels["pixel_values"], grid_thw=pixels["image_grid_thw"])
        return [output.pooler_output, *output.get("deepstack_features", [])]

    def layer_inputs(self, features: list[Tensor], is_image: Tensor) -> dict[str, Any]:
        return {"deepstack_visual_embeds": features, "visual_pos_masks": is_image} if features else {}

    def encoded_image(self, features: Tensor, positions: Tensor) -> tuple[Tensor, Pixels]:
        """vLLM's `image_embeds` for a run of image tokens, and the image's other multimodal fields."""
        rows, columns = (positions[1:, -1] - positions[1:, 0] + 1) * self.vision.spatial_merge_size
        return features, {"image_grid_thw": torch.tensor([1, rows, columns])}


class SmolVLM:
    """SmolVLM (the Idefics3 architecture): images become square tiles, and positions simply count tokens."""

    def __init__(self, config: PretrainedConfig) -> None:
        self.smallest_side = config.vision_config.patch_size * config.scale_factor
        self.patches_per_token = config.scale_factor**2

    def most_pixels(self, image_processor: Any) -> int:
        return image_processor.size["longest_edge"] ** 2

    def pixel_limit(self, image_processor: Any, max_pixels: int) -> dict[str, Any]:
        # Every image is stretched to the longest edge, so that edge, in whole tiles, is what sets the cost.
        tile = image_processor.max_image_size["longest_edge"]
        edge = min(image_processor.size["longest_edge"], tile * max(1, math.isqrt(max_pixels) // tile))
        return {
            "size": {"longest_edge": edge},
            "do_image_splitting": image_processor.do_image_splitting and edge > tile,
        }

    def pixels(self, processed: dict[str, Tensor]) -> Pixels:
        return {"pixel_values": processed["pixel_values"][0]}  # [tiles, 3, side, side]

    def dummy_image(self) -> Pixels:
        return {"pixel_values": torch.ones(1, 3, self.smallest_side, self.smallest_side)}

    def positions(self, length: int, start: int, image: Pixels | None) -> Tensor:
        return torch.arange(start, start + length)[None]

    def position_ids(self, positions: Tensor) -> Tensor:
        return positions[0]

    def encode_images(self, model: PreTrainedModel, pixels: Pixels) -> list[Tensor]:
        tiles = pixels["pixel_values"].to(model.lm_head.weight.dtype)
        features = model.model.connector(model.model.vision_model(tiles).last_hidden_state)
        return [rearrange(features, "tiles tokens D -> (tiles tokens) D")]

    def layer_inputs(self, features: list[Tensor], is_image: Tensor) -> dict[str, Any]:
        return {}

    def encoded_image(self, features: Tensor, positions: Tensor) -> tuple[Tensor, Pixels]:
        return features[None], {}


Family = Qwen | SmolVLM
FAMILIES: dict[str, type[Qwen] | type[SmolVLM]] = {"qwen3_vl": Qwen, "qwen2_5_vl": Qwen, "idefics3": SmolVLM}


def family_of(config: PretrainedConfig) -> Family:
    return FAMILIES[config.model_type](config)


def name_in_memory(key: str) -> str:
    """A safetensors key -> the parameter's name. Qwen2.5-VL's files and adapters use an older module layout."""
    key = re.sub(r"^model\.(?=layers\.|embed_tokens\.|norm\.)", "model.language_model.", key)
    return re.sub(r"^visual\.", "model.visual.", key)
