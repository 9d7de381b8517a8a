"""Case -> Prompt: the tokens, positions and pixels that the engines and the trainer share."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import deepcopy
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from PIL.Image import Image
from tokenizers import Tokenizer
from torch import Tensor

from pj.case import SYSTEM_MESSAGES, Case, Messages, chat_messages, system_in_user, task_of
from pj.data.verdict_format import VerdictFormat
from pj.images import ImageSource, load_image, scaled_down
from pj.models.families import family_of, why_unsupported
from pj.models.folders import has_tower, read_model_config
from pj.models.processor import load_processor
from pj.runtime.errors import UnusableRow, UserError, first_line, warn
from pj.runtime.run_folder import read_judge_file
from pj.samples import Pixels, Prompt

THINK = "<think>\n"
END_THINK = "\n</think>\n\n"
FORMAT_TAGS = ("<think>", "</think>", "<answer>", "</answer>")  # a target may hold them, even as special tokens
PROBE = Case(system="Judge them fairly.", question="Which fox jumps?", responses=("The quick one.", "A lazy dog, 42."))
USUAL_CONTEXT = 4096  # for a config that doesn't say
BREAK = "\ud800"  # put inside markup to keep it from matching; valid text never holds a lone surrogate


class PromptEncoder:
    """A model's tokenizer, chat template and image processor."""

    def __init__(
        self,
        folder: Path,
        system_messages: dict[str, str],
        max_pixels: int | None = None,
        adapters: Sequence[Path] = (),
    ) -> None:
        judge_config = read_judge_file(folder)
        config = read_model_config(folder)
        self.processor, self.stop_tokens = load_processor(folder, adapters)
        self.folder = folder
        self.family = family_of(config)
        self.sees = has_tower(config)
        self.is_supported = why_unsupported(config) is None
        self.context_length: int = getattr(config.get_text_config(), "max_position_embeddings", USUAL_CONTEXT)
        self.system_messages = SYSTEM_MESSAGES | judge_config.get("system_messages", {}) | system_messages
        self.overrides = system_messages  # from the user; these replace even a finished prompt's
        self.verdict_format = VerdictFormat(**judge_config.get("verdict_format", {}))
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)  # a text-only model has no more than that
        self.image_token = getattr(self.processor, "image_token_id", None)
        self.max_pixels = max_pixels
        self.pixel_limit: dict[str, Any] = {}
        if max_pixels and self.sees:
            self._limit_pixels(max_pixels)

        # A processor adds the start token that its template may lack. A text-only model's template has its own.
        self._start = [
            token for token in self.tokenizer.encode("")[:1] if self.sees and token == self.tokenizer.bos_token_id
        ]
        added = self.tokenizer.added_tokens_decoder
        self._markup_ids = {token.content: number for number, token in added.items()}
        self._markup = _any_of(self._markup_ids)
        self._tags = _any_of(filter(str.strip, self._markup_ids))  # Gemma's line breaks are added tokens too
        self._control = _any_of(
            token.content for token in added.values() if token.special and token.content not in FORMAT_TAGS
        )
        backend = self.tokenizer.backend_tokenizer
        self._plain = Tokenizer(backend.model)  # the same tokenizer, without its added tokens
        self._plain.pre_tokenizer = backend.pre_tokenizer
        if backend.normalizer is not None:
            self._plain.normalizer = backend.normalizer

        self.lacks_system_turn = False  # then the instructions begin the user's turn
        self.lacks_system_turn = not self._keeps_system_turn()
        self._require_whole_prompt(adapters[-1] if adapters else folder)
        self.stop_tokens |= self._end_of_turn()

    def _probe(self) -> Messages:
        """With an image, since some templates take a system turn only without one."""
        return chat_messages(PROBE.with_images([b""] if self.sees else []), {})

    def _keeps_system_turn(self) -> bool:
        try:
            return str(PROBE.system) in self._render(self._probe(), None)
        except UserError:
            return False

    def _require_whole_prompt(self, name: Path) -> None:
        """Check that the judge would get all that it is meant to, and that it would then be its turn to write."""
        messages = self._probe()
        text = self._render(messages, None)
        tokens = self._tokenize(text)
        decoded = "".join(self.tokenizer.decode(tokens).lower().split())
        parts = {"instructions": PROBE.system, "question": PROBE.question}
        parts |= {f"response {number}": response for number, response in enumerate(PROBE.responses, 1)}
        lost = [part for part, words in parts.items() if "".join(str(words).lower().split()) not in decoded]
        if self.sees and self.is_supported and self.image_token not in tokens:
            lost.append("image")
        if lost:
            raise UserError(
                f"{name}: a prompt loses its {', '.join(lost)} in the chat template, or in the tokenizer of "
                f"{len(self.tokenizer):,} tokens. Restore chat_template.jinja or tokenizer.json"
            )
        if text == self._render(messages, None, add_generation_prompt=False):  # in Mistral's, the turn's end is the cue
            before_reply = self._around_reply()[0].rstrip()
            if before_reply.startswith(text.rstrip()) and before_reply != text.rstrip():
                raise UserError(f"{name}: its chat template has no generation prompt. Add one to chat_template.jinja")

    def _around_reply(self) -> tuple[str, str]:
        """Render a conversation that has the judge's reply, and return the text before that and after it."""
        reply = {"role": "assistant", "content": [{"type": "text", "text": BREAK}]}
        before, _, after = self._render([*self._probe(), reply], None, add_generation_prompt=False).partition(BREAK)
        return before, after

    def _end_of_turn(self) -> set[int]:
        """Find the special token with which the template ends a reply. A base model's configs may not list it."""
        ending = self._control.match(self._around_reply()[1].lstrip())
        return {self._markup_ids[ending[0]]} if ending else set()

    def _limit_pixels(self, max_pixels: int) -> None:
        """Set on the processor itself, so that the limit is saved with an export."""
        images = self.processor.image_processor
        most = self.family.most_pixels(images)
        if max_pixels > most:
            warn(f"max_pixels can't raise this model's own limit of {most:,} pixels")
        self.pixel_limit = self.family.pixel_limit(images, max_pixels)
        self.processor.image_processor = type(images).from_dict(images.to_dict() | self.pixel_limit)

    def adopt_system_messages(self, cases: Iterable[Case]) -> None:
        """Use each task's most common system message in the finished prompts, so that inference matches training."""
        counts = Counter((task_of(case.size), case.system) for case in cases if case.system)
        self.system_messages |= {task: text for (task, text), _ in reversed(counts.most_common())} | self.overrides

    def prompt(self, case: Case) -> Prompt:
        """The prompt as in training. It ends with an opened <think>, if the verdict format has thinking."""
        messages = chat_messages(case, self.system_messages, self.overrides)
        return self.encode(messages, case.images, self.verdict_format.thinking)

    def encode(self, messages: Messages, sources: Sequence[ImageSource], thinking: bool | None) -> Prompt:
        """Whether the prompt ends in an opened <think> is up to `thinking`, or for None to the chat template."""
        if sources and not self.sees:
            raise UnusableRow("it has an image, and this model reads only text")
        messages = deepcopy(messages)
        for message in messages:
            # User text never becomes an added token. A system message may hold <think>, but no special token.
            markup = self._control if message["role"] == "system" else self._tags
            for part in message["content"]:
                if part["type"] == "text":
                    part["text"] = _escape(markup, part["text"])
        text = self._render(messages, thinking)
        if thinking is not None and text.endswith(THINK) != thinking:
            text += THINK if thinking else END_THINK
        unexpanded = self._tokenize(text)
        if unexpanded[: len(self._start)] != self._start:
            unexpanded = self._start + unexpanded

        images = [scaled_down(load_image(source), None if self.pixel_limit else self.max_pixels) for source in sources]
        if not self.is_supported:  # vLLM expands the images, and these tokens only give the length
            tokens = self._process(text.replace(BREAK, " "), images)["input_ids"][0].tolist() if images else unexpanded
            slots = [i for i, token in enumerate(tokens) if token == self.image_token]
            return Prompt(tokens, self.family.positions(len(tokens), 0, None), slots, [], images, unexpanded)
        outputs = (self._process(self.processor.image_token, [image]) for image in images)
        processed = [(output["input_ids"][0].tolist(), self.family.pixels(output)) for output in outputs]
        remaining = iter(processed)
        pieces: list[tuple[list[int], Pixels | None]] = []  # each image, and each run of text between them
        for is_image, group in groupby(unexpanded, lambda token: token == self.image_token):
            run = list(group)
            pieces += [next(remaining) for _ in run] if is_image else [(run, None)]
        tokens = [token for piece, _ in pieces for token in piece]
        positions = []
        start = 0
        for piece, pixels in pieces:
            positions.append(self.family.positions(len(piece), start, pixels))
            start = int(positions[-1].max()) + 1
        slots = [i for i, token in enumerate(tokens) if token == self.image_token]
        return Prompt(tokens, torch.cat(positions, 1), slots, [pixels for _, pixels in processed], images, unexpanded)

    def check_length(self, prompt: Prompt, max_tokens: int) -> None:
        """Measured with the images expanded. A long prompt is refused, as truncation could split an image."""
        limit = min(max_tokens, self.context_length - 1)
        if len(prompt.tokens) > limit:
            raise UnusableRow(
                f"its prompt has {len(prompt.tokens)} tokens, {len(prompt.image_slots)} of them for images, "
                f"and the limit is {limit}: raise max_prompt_tokens or lower max_pixels"
            )

    def template_opens_thinking(self, thinking: bool | None = None) -> bool:
        return self._render(chat_messages(Case(), {}), thinking).endswith(THINK)

    def completion(self, text: str) -> list[int]:
        """The tokens of an SFT target, with the stop token."""
        return [*self._tokenize(_escape(self._control, text.removeprefix(THINK))), self.tokenizer.eos_token_id]

    def decode(self, tokens: list[int]) -> str:
        """Keeps every tag, as the verdict depends on them; drops only the stop token."""
        return self.tokenizer.decode(tokens[:-1] if self.stopped(tokens) else tokens, skip_special_tokens=False)

    def stopped(self, tokens: list[int]) -> bool:
        return tokens[-1] in self.stop_tokens

    def _render(self, messages: Messages, thinking: bool | None, add_generation_prompt: bool = True) -> str:
        has_switch = "enable_thinking" in self.processor.chat_template
        switch = {"enable_thinking": thinking} if has_switch and thinking is not None else {}
        if self.lacks_system_turn:
            messages = system_in_user(messages)
        if not self.sees:  # its template takes plain strings
            messages = [own | {"content": "".join(part["text"] for part in own["content"])} for own in messages]
        try:
            return self.processor.apply_chat_template(
                messages, add_generation_prompt=add_generation_prompt, tokenize=False, **switch
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"{self.folder}: its chat template fails: {first_line(error)}. Restore it") from None

    def _tokenize(self, text: str) -> list[int]:
        if BREAK not in text:
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        tokens: list[int] = []
        for i, piece in enumerate(self._markup.split(text)):  # text and markup alternate
            tokens += [self._markup_ids[piece]] if i % 2 else self._plain.encode(piece.replace(BREAK, "")).ids
        return tokens

    def _process(self, text: str, images: list[Image]) -> dict[str, Tensor]:
        """The tokens with the images' placeholders expanded, and the vision tower's inputs."""
        try:
            return self.processor(text=text, images=images, add_special_tokens=False, return_tensors="pt")
        except (ValueError, RuntimeError) as error:
            sizes = " or ".join(f"{image.width}x{image.height}" for image in images)
            raise UnusableRow(f"the model can't take a {sizes} image: {first_line(error)}") from None


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(words, key=len, reverse=True))) or '(?!)'})")


def _escape(markup: re.Pattern[str], text: str) -> str:
    return markup.sub(lambda match: BREAK.join(match[0]), text)
