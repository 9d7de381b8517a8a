"""The built-in engine: batched decoding in plain PyTorch, with one prefill for all of a prompt's samples."""

from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, groupby, islice

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from pj.engines.base import CPU_CACHE_BYTES, EngineOptions, Job, Sampling
from pj.images import digest
from pj.models.delta_net import Scan, State
from pj.models.features import FeatureCache
from pj.models.layers import attention_layers, empty_model, engine_weights, recurrent_layers
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.packing import pack
from pj.policy import encode_images, hidden_states
from pj.runtime import devices
from pj.runtime.watchdog import Stopped, stop_requested
from pj.samples import Group, share_start

PREFILL_TOKENS = 8192  # per pass
FIRST_CHUNK_TOKENS = 512  # the KV cache first has room for this many new tokens
MAX_ROWS = 512  # each row needs a vocabulary's worth of logits
MAX_JOBS = 128  # streamed jobs whose pixels are in memory at once


class Cache:
    """Keys, values and recurrent states, a row per unfinished sample. Prompts are right-aligned."""

    def __init__(self, shape: tuple[list[int], int, int], prompt_lengths: list[int], max_new_tokens: int) -> None:
        layers, heads, head_dim = shape
        self.slot = {layer: i for i, layer in enumerate(layers)}  # only attention layers have keys
        self.states: dict[int, State] = {}  # by recurrent layer
        device = devices.device()
        self.end = max(prompt_lengths)
        columns = self.end + max_new_tokens
        size = (len(layers), 2, len(prompt_lengths), heads, columns, head_dim)
        self.store = torch.empty(size, dtype=devices.compute_dtype(), device=device)
        self.store[..., : self.end, :] = 0  # masked columns must still be finite
        starts = self.end - torch.tensor(prompt_lengths, device=device)
        self.visible = torch.arange(columns, device=device) >= starts[:, None]  # [rows, columns]

    def write_prompt(self, layer: int, rows: slice, keys_and_values: Tensor) -> None:
        """[2, 1, kv heads, prompt length, d], copied into each of the prompt's rows."""
        self.store[self.slot[layer], :, rows, :, self.end - keys_and_values.shape[3] : self.end] = keys_and_values

    def write_state(self, layer: int, rows: slice, state: State) -> None:
        """A prompt's last state, copied into each of its rows."""
        if layer not in self.states:
            self.states[layer] = tuple(part.new_empty(len(self.visible), *part.shape[1:]) for part in state)
        for stored, part in zip(self.states[layer], state, strict=True):
            stored[rows] = part

    def recur(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        output, self.states[layer] = scan(inputs, self.states[layer])
        return output

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """One new token per row, stored in the last column."""
        rows, kv_heads = k.shape[:2]
        keys, values = self.store[self.slot[layer], :, :rows, :, : self.end]
        keys[:, :, -1:] = k
        values[:, :, -1:] = v
        # GQA: the query heads that share a KV head are treated as several queries of that head.
        q = rearrange(q, "rows (kv_heads shared) 1 d -> rows kv_heads shared d", kv_heads=kv_heads)
        output = F.scaled_dot_product_attention(
            q, keys, values, self.visible[:rows, None, None, : self.end], scale=scale
        )
        return rearrange(output, "rows kv_heads shared d -> rows 1 (kv_heads shared) d")

    def drop(self, finished: list[bool]) -> list[int]:
        """Fill finished rows with the last unfinished ones, which copies the least. Returns each row's old index."""
        kept = list(range(finished.count(False)))
        movers = (row for row in range(len(kept), len(finished)) if not finished[row])
        for row in range(len(kept)):
            if finished[row]:
                kept[row] = next(movers)
                self.store[:, :, row, :, : self.end] = self.store[:, :, kept[row], :, : self.end]
                self.visible[row] = self.visible[kept[row]]
        for layer, state in self.states.items():
            self.states[layer] = tuple(part[kept] for part in state)
        return kept


def pick_tokens(logits: Tensor, draws: Tensor, sampling: Sampling) -> Tensor:
    """[rows, vocabulary] and [rows] uniform draws -> [rows] tokens, after temperature, top-k and top-p."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    top = logits.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1]))
    probabilities = (top.values / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        probabilities = probabilities * (probabilities.cumsum(-1) - probabilities < sampling.top_p)
    cumulative = probabilities.cumsum(-1)
    return top.indices.gather(-1, torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])).squeeze(-1)


class TorchEngine:
    """Holds the whole model on each rank: ranks finish at different times, so they can't gather shards together."""

    def __init__(self, weights: StoredWeights, encoder: PromptEncoder, options: EngineOptions) -> None:
        self.model = empty_model(weights.folder).requires_grad_(False).eval()
        self.encoder = encoder
        self.logprob_temperature = options.logprob_temperature
        attention = attention_layers(self.model)
        itemsize = devices.compute_dtype().itemsize
        kv_heads = self.model.config.get_text_config().num_key_value_heads
        head_dim = attention[0].head_dim
        self.cache_shape = ([layer.layer_idx for layer in attention], kv_heads, head_dim)
        cache_bytes = CPU_CACHE_BYTES
        if torch.cuda.is_available():
            cache_bytes = int(options.memory * torch.cuda.mem_get_info()[1]) - self.model.num_parameters() * itemsize
        token_bytes = 2 * len(attention) * kv_heads * head_dim * itemsize
        self.cache_tokens = cache_bytes // token_bytes
        self.state_tokens = sum(layer.state_bytes for layer in recurrent_layers(self.model)) // token_bytes  # per row
        self.sync(engine_weights(weights))

    @devices.timed("sync")
    def sleep(self) -> None:
        for parameter in self.model.parameters():
            _set_weight(parameter, parameter.to("meta"))

    @devices.timed("sync")
    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.clear_caches()
        for name, weight in weights:
            copy = weight.to(devices.device(), devices.compute_dtype(), copy=True)
            _set_weight(self.model.get_parameter(name), copy)

    def clear_caches(self) -> None:
        self.features = FeatureCache()

    @torch.no_grad()
    def decode(self, jobs: Sequence[Job], pausable: bool = False) -> Generator[list[Job], None, None]:
        # Most samples end long before the limit, so the cache is sized for one chunk of tokens at a time. Unfinished
        # samples continue in a longer chunk, with their tokens so far prefilled as part of the prompt.
        decoded = 0
        while waiting := [job for job in jobs if not job.sample.finished]:
            most_left = max(job.sampling.max_tokens - len(job.sample.tokens) for job in waiting)
            steps = min(3 * decoded or FIRST_CHUNK_TOKENS, most_left)
            longest = max(len(job.prompt.tokens) + len(job.sample.tokens) for job in waiting) + steps
            shared = groupby(waiting, lambda job: id(job.sample if job.sample.tokens else job.prompt))
            groups = [list(group) for _, group in shared]  # each has one prefill
            max_rows = min(MAX_ROWS, self.cache_tokens // (longest + self.state_tokens))
            for part in _batches(list(map(len, groups)), max_rows):
                yield from self._decode_chunk(groups[part], steps)
            decoded += steps

    def stream(self, jobs: Iterator[Job]) -> Iterator[Job]:
        for first in jobs:
            batch = [first, *islice(jobs, max(0, min(MAX_JOBS, self.cache_tokens // len(first.prompt.tokens)) - 1))]
            yield from chain.from_iterable(self.decode(self._share_images(batch)))

    def _share_images(self, jobs: list[Job]) -> list[Job]:
        """Judging asks about an image several times. Encode it once, and put prompts that begin alike side by side."""
        alike: dict[Hashable, list[Job]] = {}
        for job in jobs:
            if stop_requested():
                raise Stopped
            prompt = job.prompt
            keys = [digest(image) for image in prompt.images]
            if self.features.is_full:  # an image's calls are adjacent, so old entries are rarely reused
                self.clear_caches()
            if prompt.pixels:
                self.features.attach_on_this_rank(prompt, keys, partial(encode_images, self.model))
            beginning = (*keys, *prompt.tokens[: prompt.image_slots[-1]]) if keys else object()
            alike.setdefault(beginning, []).append(job)
        for neighbours in alike.values():
            share_start([job.prompt for job in neighbours])
        return list(chain(*alike.values()))

    def _decode_chunk(self, job_groups: list[list[Job]], steps: int) -> Iterator[list[Job]]:
        device = devices.device()
        jobs = list(chain(*job_groups))
        groups = [Group(g[0].prompt.followed_by(g[0].sample.tokens), [job.sample for job in g]) for g in job_groups]
        prompts = [group.prompt for group in groups for _ in group.samples]
        cache = Cache(self.cache_shape, [len(prompt.tokens) for prompt in prompts], steps)
        hidden = self._prefill(groups, cache)  # [rows, D]
        positions = torch.tensor([prompt.next_position for prompt in prompts], device=device)
        axes = len(prompts[0].positions)
        text_model = self.model.get_decoder()
        draws = torch.stack([_draws(job, steps) for job in jobs]).to(device)  # [rows, steps]
        sampling = jobs[0].sampling
        active = torch.arange(len(jobs), device=device)  # which job each row of the cache holds

        for step in range(steps):
            if stop_requested():
                raise Stopped
            logits = self.model.lm_head(hidden).float()
            tokens = pick_tokens(logits, draws[active, step], sampling)
            logprobs = -F.cross_entropy(logits.div_(self.logprob_temperature), tokens, reduction="none")
            running = [jobs[index] for index in active.tolist()]
            for job, token, logprob in zip(running, tokens.tolist(), logprobs.tolist(), strict=True):
                job.append(token, logprob, self.encoder.stop_tokens)
            if sampling.top_logprobs:
                top = logits.log_softmax(-1).topk(sampling.top_logprobs)
                for job, likeliest, values in zip(running, top.indices.tolist(), top.values.tolist(), strict=True):
                    job.note_alternatives(zip(likeliest, values, strict=True))
            yield [job for job in running if job.sample.finished]
            finished = [job.sample.finished for job in running]
            if all(finished) or step == steps - 1:
                break
            if any(finished):
                kept = cache.drop(finished)
                active = active[kept]
                tokens = tokens[kept]
            cache.end += 1
            position_ids = self.encoder.family.position_ids((positions[active] + step).expand(axes, -1)[..., None])
            output = text_model(
                tokens[:, None], position_ids=position_ids, use_cache=False, attend=cache.attend, recur=cache.recur
            )
            hidden = output.last_hidden_state[:, 0]

    def _prefill(self, groups: list[Group], cache: Cache) -> Tensor:
        """Run each prompt once, cache it for all its samples, and return each row's last hidden state."""
        counts = [len(group.samples) for group in groups]
        rows = [slice(sum(counts[:i]), sum(counts[: i + 1])) for i in range(len(groups))]
        parts = _batches([len(group.prompt.tokens) for group in groups], PREFILL_TOKENS)
        last = torch.cat([self._prefill_pass(groups[part], rows[part], cache) for part in parts])
        return last.repeat_interleave(torch.tensor(counts, device=last.device), dim=0)

    def _prefill_pass(self, groups: list[Group], rows: list[slice], cache: Cache) -> Tensor:
        batch = pack([Group(group.prompt) for group in groups])
        slots = [torch.tensor(prompt, device=batch.tokens.device) for prompt in batch.prompt_slots]

        def attend_and_store(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            keys_and_values = torch.stack([k, v])
            for prompt_rows, prompt_slots in zip(rows, slots, strict=True):
                cache.write_prompt(layer, prompt_rows, keys_and_values.index_select(3, prompt_slots))
            return batch.segments.attend(layer, q, k, v, scale)

        def recur_and_store(layer: int, scan: Scan, inputs: Tensor) -> Tensor:
            states = []

            def scan_and_keep(part: Tensor, before: State | None) -> tuple[Tensor, State]:
                output, after = scan(part, before)
                states.append(after)
                return output, after

            output = batch.segments.recur(layer, scan_and_keep, inputs)
            by_end = dict(zip(accumulate(batch.segments.query_lengths), states, strict=True))
            for prompt_rows, prompt_slots in zip(rows, batch.prompt_slots, strict=True):
                cache.write_state(layer, prompt_rows, by_end[prompt_slots[-1] + 1])
            return output

        features = encode_images(self.model, batch.pixels) if batch.pixels else batch.features
        hidden = hidden_states(self.model, batch, features, attend_and_store, recur_and_store)
        return hidden[[prompt_slots[-1] for prompt_slots in batch.prompt_slots]]


def _set_weight(parameter: nn.Parameter, value: Tensor) -> None:
    """Change what a parameter holds, device and all. It stays the same object, so tied weights stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(value, requires_grad=False))


def _draws(job: Job, steps: int) -> Tensor:
    """Each sample has its own random numbers, so its text doesn't depend on what else is in the batch."""
    used = len(job.sample.tokens)
    return torch.rand(used + steps, generator=torch.Generator().manual_seed(job.seed))[used:]


def _batches(sizes: list[int], limit: int) -> Iterator[slice]:
    """Consecutive runs whose sizes add up to at most `limit`; an item over the limit goes alone."""
    start = total = 0
    for i, size in enumerate(sizes):
        if i > start and total + size > limit:
            yield slice(start, i)
            start = i
            total = 0
        total += size
    if sizes:
        yield slice(start, len(sizes))
