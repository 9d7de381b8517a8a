"""A Prompt in vLLM's terms: with its images, or with a frozen tower's features, so that vLLM's own tower isn't run."""

from itertools import groupby
from typing import Any

import torch
from vllm.inputs import mm_input
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalFlatField,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)

from pj.families import Family
from pj.images import digest
from pj.prompt import Prompt


def engine_input(prompt: Prompt, family: Family, renderer: Any) -> Any:
    if not prompt.features:
        images = {"image": prompt.images} if prompt.images else {}
        return renderer.render_cmpl([{"prompt_token_ids": prompt.unexpanded, "multi_modal_data": images}])[0]

    # To vLLM, each unbroken run of image tokens is an image: a whole one for Qwen, a tile for SmolVLM.
    runs = [[slot for _, slot in run] for _, run in groupby(enumerate(prompt.image_slots), lambda s: s[1] - s[0])]
    features = torch.cat(prompt.features, dim=-1).split([len(run) for run in runs])  # each [run, kinds * D]
    items = []
    for run, own in zip(runs, features, strict=True):
        embeddings, others = family.encoded_image(own, prompt.positions[:, run])
        fields = {
            name: MultiModalFieldElem(value, MultiModalBatchedField(keep_on_cpu=True)) for name, value in others.items()
        }
        fields["image_embeds"] = MultiModalFieldElem(embeddings, MultiModalFlatField(slices=[slice(len(embeddings))]))
        items.append(MultiModalKwargsItem(fields))
    name = digest(" ".join(map(digest, prompt.images)).encode())  # vLLM's prefix cache tells images apart by it
    return mm_input(
        prompt.tokens,
        MultiModalKwargsItems({"image": items}),
        {"image": [f"{name}-{number}" for number in range(len(runs))]},
        {"image": [PlaceholderRange(run[0], len(run)) for run in runs]},
    )
