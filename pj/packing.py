"""Groups of samples -> one packed row of tokens with no padding, in which a group shares one copy of its prompt.

    tokens     prompt | sample 1        | sample 2        | next prompt ...
    attends    itself | prompt + itself | prompt + itself | itself
    positions  0 .. p | p+1 ..          | p+1 ..          | 0 ..

So a prompt and its images are computed once per pass. The result equals running every prompt + sample alone.
Prompts that differ only in the order of their responses share their start, with the images, in the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from pj.models.delta_net import Scan, State
from pj.models.families import concat_pixels
from pj.models.layers import flash_attention
from pj.runtime import devices
from pj.samples import Group, Pixels, Prompt, Sample

MAX_MASK_SIZE = 2**22  # queries x keys of one segment


@dataclass
class Segments:
    """Each prompt and each sample is a segment: a run of queries, with the keys that they may attend to."""

    query_lengths: list[int]
    key_lengths: list[int]
    key_index: Tensor  # [sum(key_lengths)] where each segment's keys lie in the packed row

    def __post_init__(self) -> None:
        self.cu_seqlens = [
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.key_index.device)
            for lengths in (self.query_lengths, self.key_lengths)
        ]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """The language model's layers call this in place of their own attention. Returns [1, T, heads, d]."""
        q, k, v = (rearrange(x, "1 heads T d -> T heads d") for x in (q, k, v))
        k = k.index_select(0, self.key_index)
        v = v.index_select(0, self.key_index)
        if q.is_cuda and q.dtype != torch.float32:  # varlen FlashAttention: the same result as the code below it
            layout = (*self.cu_seqlens, max(self.query_lengths), max(self.key_lengths))
            return flash_attention(q, k, v, layout, scale, causal=True)[None]
        segments = zip(q.split(self.query_lengths), k.split(self.key_lengths), v.split(self.key_lengths), strict=True)
        return torch.cat([_attend_causally(*segment, scale) for segment in segments], dim=1)

    def recur(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        """A recurrent layer (few models have any) keeps a state in place of keys. A sample starts from its prompt's."""
        outputs = []
        state_after: dict[int, State | None] = {0: None}  # by the number of tokens seen. A new prompt overwrites them
        for part, keys in zip(inputs.split(self.query_lengths, dim=1), self.key_lengths, strict=True):  # [1, length, C]
            output, state_after[keys] = scan(part, state_after[keys - part.shape[1]])
            outputs.append(output)
        return torch.cat(outputs, dim=1)


def _attend_causally(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """One segment. The mask is aligned at the bottom right, so the last query sees every key."""
    queries = len(q)
    keys = len(k)
    q, k, v = (rearrange(x, "T heads d -> 1 heads T d") for x in (q, k, v))
    if queries < keys and queries * keys <= MAX_MASK_SIZE:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        output = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    else:  # a mask grows with the square of the length. With dummy queries for the prompt, none is needed
        q = F.pad(q, (0, 0, keys - queries, 0))
        output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)[:, :, -queries:]
    return rearrange(output, "1 heads T d -> 1 T heads d")


class Logprobs(NamedTuple):
    """Of a batch's N sampled tokens."""

    tempered: Tensor  # [N] at the sampling temperature, over the whole vocabulary (no top-p or top-k): what is trained
    raw: Tensor  # [N] at temperature 1, without a gradient: what the engine gives, unless importance_cap is set
    entropy: Tensor  # [N] of the tempered distribution, without a gradient: for the logs

    def detach(self) -> "Logprobs":
        return self._replace(tempered=self.tempered.detach())


@dataclass(eq=False)
class Batch:
    """T tokens go into the model, and it predicts the N that were sampled. Prompt tokens carry no loss."""

    tokens: Tensor  # [T]
    positions: Tensor  # [axes, T]: one axis, or for some models three (time, row, column)
    segments: Segments
    pixels: Pixels  # the vision tower's inputs, for all images
    features: list[Tensor]  # in place of the pixels, if the tower is frozen and has already encoded them
    image_slots: Tensor  # [image tokens] where the image features go
    logit_index: Tensor  # [N] which of the T hidden states predicts each sampled token
    targets: Tensor  # [N] the sampled tokens
    engine_logprobs: Tensor  # [N]
    samples: list[Sample]
    lengths: list[int]  # of the samples, which add up to N
    prompt_slots: list[list[int]]  # where each group's prompt lies in the row
    old: Logprobs | None = None  # under the policy that sampled
    ref: Logprobs | None = None  # under the reference model

    @property
    def spans(self) -> list[slice]:
        """Where each sample lies among the N."""
        return [slice(start, stop) for start, stop in pairwise([0, *accumulate(self.lengths)])]


def by_start(groups: Sequence[Group]) -> list[list[Group]]:
    """Split the groups into runs whose prompts share a start. Without `orders`, each group is alone."""
    runs = groupby(groups, lambda group: group.prompt.start or object())  # a new object equals nothing
    return [list(alike) for _, alike in runs]


def pack(groups: Sequence[Group]) -> Batch:
    tokens: list[int] = []
    positions: list[Tensor] = []
    segments: list[tuple[int, list[int]]] = []  # (how many queries, which keys)

    def append(context: list[int], new_tokens: list[int], new_positions: Tensor) -> list[int]:
        """Add a segment that attends to the slots in `context`. Returns those slots and its own."""
        slots = context + list(range(len(tokens), len(tokens) + len(new_tokens)))
        tokens.extend(new_tokens)
        positions.append(new_positions)
        if new_tokens:
            segments.append((len(new_tokens), slots))
        return slots

    with_images: list[Prompt] = []
    image_slots: list[int] = []
    prompt_slots: list[list[int]] = []
    logit_index: list[int] = []
    for alike in by_start(groups):
        first = alike[0].prompt
        shared = first.start.length if first.start else len(first.tokens)
        start_slots = append([], first.tokens[:shared], first.positions[:, :shared])
        with_images.append(first)
        image_slots += [start_slots[slot] for slot in first.image_slots]
        for group in alike:
            prompt = append(start_slots, group.prompt.tokens[shared:], group.prompt.positions[:, shared:])
            prompt_slots.append(prompt)
            for sample in group.samples:
                inputs = sample.tokens[:-1]  # nothing is predicted from the last token
                slots = append(prompt, inputs, group.prompt.positions_after(len(inputs)))
                logit_index += slots[len(prompt) - 1 :]  # the prompt's end predicts the sample's first token

    device = devices.device()
    samples = [sample for group in groups for sample in group.samples]
    features = [prompt.features for prompt in with_images if prompt.features]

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
        pixels=concat_pixels([image for prompt in with_images for image in prompt.pixels]),
        features=[torch.cat(level).to(device) for level in zip(*features, strict=True)],
        image_slots=indices(image_slots),
        logit_index=indices(logit_index),
        targets=indices([token for sample in samples for token in sample.tokens]),
        engine_logprobs=torch.tensor([logprob for sample in samples for logprob in sample.logprobs], device=device),
        samples=samples,
        lengths=[len(sample.tokens) for sample in samples],
        prompt_slots=prompt_slots,
    )
