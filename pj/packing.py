"""Groups of samples -> a packed batch: one row of tokens, each prompt once, no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pj import devices
from pj.attention import Segments
from pj.families import Pixels
from pj.prompt import Prompt


@dataclass
class Sample:
    tokens: list[int]  # with the stop token, if it got that far
    logprobs: list[float]  # the engine's, at temperature 1 and unfiltered
    text: str = ""
    reward: float = 0.0
    advantage: float = 0.0


@dataclass
class Group:
    prompt: Prompt
    samples: list[Sample] = field(default_factory=list)


FILLER = Group(Prompt(tokens=[0, 0], positions=torch.arange(2)[None]))


@dataclass(eq=False)
class Batch:
    """T tokens go into the model, and it predicts N response tokens."""

    tokens: Tensor  # [T]
    positions: Tensor  # [axes, T]
    segments: Segments
    pixels: Pixels
    features: list[Tensor]  # in place of the pixels, where a frozen tower has seen them
    image_slots: Tensor  # [image tokens] where the image features go
    predictors: Tensor  # [N] whose hidden state predicts each response token
    targets: Tensor  # [N] the response tokens
    advantages: Tensor  # [N]
    engine_logprobs: Tensor  # [N]


def joined(images: Sequence[Pixels]) -> Pixels:
    keys = images[0] if images else ()
    return {key: torch.cat([image[key] for image in images]).to(devices.device()) for key in keys}


def pack(groups: Sequence[Group]) -> Batch:
    tokens: list[int] = []
    positions: list[Tensor] = []
    image_slots: list[int] = []
    predictors: list[int] = []
    segments: list[tuple[int, list[int]]] = []  # (how many queries, which keys)
    for group in groups:
        prompt = group.prompt
        shared = list(range(len(tokens), len(tokens) + len(prompt.tokens)))
        image_slots += [shared[slot] for slot in prompt.image_slots]
        tokens += prompt.tokens
        positions.append(prompt.positions)
        segments.append((len(shared), shared))
        for sample in group.samples:
            inputs = sample.tokens[:-1]  # nothing is predicted from the last token
            own = list(range(len(tokens), len(tokens) + len(inputs)))
            predictors += [shared[-1], *own]  # the prompt's end predicts every sample's first token
            tokens += inputs
            positions.append(prompt.positions_after(len(own)))
            if own:
                segments.append((len(own), shared + own))

    device = devices.device()
    samples = [sample for group in groups for sample in group.samples]
    images = [image for group in groups for image in group.prompt.pixels]
    seen = [group.prompt.features for group in groups if group.prompt.features]

    def indices(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    return Batch(
        tokens=indices(tokens),
        positions=torch.cat(positions, dim=1).to(device),
        segments=Segments(
            query_lengths=[queries for queries, _ in segments],
            key_lengths=[len(keys) for _, keys in segments],
            key_index=indices([key for _, keys in segments for key in keys]),
        ),
        pixels=joined(images),
        features=[torch.cat(kind).to(device) for kind in zip(*seen, strict=True)],
        image_slots=indices(image_slots),
        predictors=indices(predictors),
        targets=indices([token for sample in samples for token in sample.tokens]),
        advantages=torch.tensor([sample.advantage for sample in samples for _ in sample.tokens], device=device),
        engine_logprobs=torch.tensor([logprob for sample in samples for logprob in sample.logprobs], device=device),
    )
