"""The Judge that sample.py, evaluate.py and your own programs share: a local model, or one on a server."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pj.case import SYSTEM_MESSAGES, Case, chat_messages
from pj.data.columns import Columns
from pj.data.finished_prompts import pinned_by_closing_line, require_fair_positions
from pj.data.rows import RowReader
from pj.data.verdict_format import read_prompts
from pj.engines.base import Sampling
from pj.images import ImageSource, digest
from pj.inference import selection
from pj.inference.calls import (
    PAPER_MAX_TOKENS,
    Call,
    Model,
    Reply,
    SavedReplies,
    ask,
    has_other_weights,
    judge_sampling,
    key_of,
)
from pj.inference.expected import TOP_LOGPROBS
from pj.inference.options import JudgeOptions
from pj.inference.verdicts import Verdict, combine
from pj.ranking import Order, rotations_first
from pj.runtime.errors import UnusableRow, UserError, excerpt, warn
from pj.runtime.ranks import permutation, seed_for
from pj.runtime.settings import describe

MAX_REWARDLESS_CALLS = 3  # of `reward`, after which its trainer is clearly learning nothing

Question = str | list[dict[str, Any]]  # or chat messages that end with it
Images = ImageSource | str | Sequence[ImageSource | str]


class Judge:
    """Judges with the system messages, verdict format, image size and response limit of the model's training."""

    def __init__(
        self, ckpt: str | Path, *, replies: str | Path | None = None, api_key: str | None = None, **keywords: Any
    ) -> None:
        """Replies are saved in the folder `replies`. `api_key` replaces OPENAI_API_KEY. The rest are JudgeOptions."""
        paths_as_text = {key: str(value) if isinstance(value, Path) else value for key, value in keywords.items()}
        try:
            self.options = JudgeOptions.model_validate(paths_as_text, strict=False)
        except ValidationError as error:
            raise UserError(describe(error)) from None
        self.name = str(ckpt)
        self.prompts = read_prompts(self.options.prompts)
        self.usage: Counter[str] = Counter()  # calls and tokens: in all, and as new_NAME without the saved ones
        self.failures: list[str] = []  # the server's, one for each failed call
        self._counted: set[str] = set()
        self._saved = SavedReplies(Path(replies) if replies else None)
        key = os.environ.get("OPENAI_API_KEY", "") if api_key is None else api_key
        self.model, trained, self.run = _open(self.name, key.strip(), self.options)  # `run` is its training's config
        self.fingerprint = digest(self.model.identity.split()[0].encode())[:16]  # of its weights, or its served name
        self._must_check_replies = self.options.check_replies and bool(self.options.endpoint)
        self._rewardless_calls = 0

        self.verdict_format = self.prompts.verdict_format(trained)
        self._system_messages = self.verdict_format.reworded(SYSTEM_MESSAGES | trained.get("system_messages", {}))
        replaced = trained.get("replaces_rows_messages", ())  # by its `prompts`
        self._overrides = {task: self._system_messages[task] for task in replaced} | self.prompts.messages
        self.at_once: int = trained.get("responses") or (2 if self.run.get("reward") == "pair" else 3)
        self.trained_size = self.at_once if trained else 1  # a judge that we trained may know no smaller case
        self._was_trained_on_ratings = trained.get("responses") == 1 or self.run.get("reward") == "rating"
        self.max_tokens: int = self.options.max_response_tokens or trained.get("max_response_tokens", PAPER_MAX_TOKENS)

    @property
    def is_local(self) -> bool:
        """Whether its weights are on this disk, even if a server runs them."""
        return not self.options.endpoint or Path(self.name).is_dir()

    @property
    def ratings(self) -> list[float] | None:
        """The ratings that the ends of its scale stand for, if it was trained on ratings."""
        is_known = self._was_trained_on_ratings
        return list(self.verdict_format.ratings or (self.verdict_format.scale if is_known else ())) or None

    def score(self, question: Question, response: str, images: Images = (), **options: Any) -> Verdict:
        return self.rank(question, [response], images, **options)

    def compare(self, question: Question, first: str, second: str, images: Images = (), **options: Any) -> Verdict:
        return self.rank(question, [first, second], images, **options)

    def rank(self, question: Question, responses: Sequence[str], images: Images = (), **options: Any) -> Verdict:
        """Takes a `rubric`, a `reference`, and the options of `judge`. Raises UserError if the case can't be judged."""
        row = _row(question, images, options) | {"responses": selection.listed(responses)}
        [verdict] = self.judge([row], **options)
        if verdict.error:
            raise UserError(f"the case can't be judged: {verdict.error}")
        return verdict

    def best(
        self, question: Question, responses: Sequence[str], images: Images = (), at_once: int = 0, **options: Any
    ) -> int:
        """Return the index of the best of any number of responses. Takes the options of `rank`."""
        row = _row(question, images, options)
        return selection.best(self._scorer(at_once, options), row, selection.listed(responses))

    def reward(
        self, prompts: Sequence[Any], completions: Sequence[Any], at_once: int = 0, **columns: Any
    ) -> list[float | None]:
        """A reward function for TRL: each completion's score, or None with a warning if it got no verdict."""
        rewards, problem = selection.rewards(self._scorer(at_once, {}), prompts, completions, columns)
        self._rewardless_calls = self._rewardless_calls + 1 if problem else 0
        if self._rewardless_calls >= MAX_REWARDLESS_CALLS:
            raise UserError(f"no completion has had a reward in {MAX_REWARDLESS_CALLS} calls in a row: {problem}")
        return rewards

    def _scorer(self, at_once: int, options: dict[str, Any]) -> selection.Scorer:
        return selection.Scorer(partial(self.judge, **options), at_once or self.at_once, self.trained_size)

    def judge(
        self,
        cases: Iterable[dict[str, Any] | Case],
        *,
        orders: int = 1,
        samples: int = 1,
        temperature: float | None = None,
        seed: int = 0,
        shuffle: bool = True,
        progress: bool = False,
        columns: Columns = None,
    ) -> Iterator[Verdict]:
        """Yield a verdict per case, in order: the mean of `samples` votes on each of `orders` orders."""
        temperature = float(samples > 1) if temperature is None else temperature
        if min(orders, samples) < 1 or temperature < 0 or (samples > 1 and not temperature):
            raise UserError("orders and samples must be 1 or more, and several samples need a temperature above 0")
        read = _read(cases, columns)
        if shuffle:
            require_fair_positions([case for case in read if isinstance(case, Case)])
        plans: list[tuple[Case, list[Order]] | Verdict] = []
        calls = []
        for case in read:
            if isinstance(case, Verdict):
                plans.append(case)
                continue
            try:
                shown = [(order, case.select(order)) for order in _orders(case, orders, shuffle)]
            except UnusableRow as reason:
                plans.append(Verdict(case.id, error=str(reason)))
                continue
            plans.append((case, [order for order, _ in shown for _ in range(samples)]))
            for order, reordered in shown:
                calls += [self.call(reordered, seed_for(seed, case.id, *order, n)) for n in range(samples)]
        replies = self.ask(calls, judge_sampling(temperature, self.max_tokens), self.name if progress else "")
        for plan in plans:
            if isinstance(plan, Verdict):
                yield plan
            else:
                yield combine(*plan, list(islice(replies, len(plan[1]))), self.verdict_format)
        next(replies, None)  # exhaust the generator, so that every rank reaches its all_gather

    def call(self, case: Case, seed: int = 0, open_thinking: bool = True, system: str | None = None) -> Call:
        """`system` is a benchmark's own message, which only --prompts replaces."""
        overrides = self.prompts.messages if system else self._overrides
        messages = chat_messages(replace(case, system=system or case.system), self._system_messages, overrides)
        thinking = (open_thinking or None) if self.verdict_format.thinking else False
        return Call(messages, case.images, seed, thinking, case.where)

    def ask(self, calls: Sequence[Call], sampling: Sampling, task: str) -> Iterator[Reply]:
        if self.options.expected:
            sampling = replace(sampling, top_logprobs=TOP_LOGPROBS)
        if self._must_check_replies:
            self._check_saved_replies(calls, sampling)
        for reply in ask(self.model, calls, sampling, self._saved, task):
            if reply.key not in self._counted and (any(reply.tokens) or not reply.error):
                self._counted.add(reply.key)
                used = dict(zip(("calls", "prompt_tokens", "completion_tokens"), (1, *reply.tokens), strict=True))
                self.usage.update(used | {f"new_{name}": count * (not reply.was_saved) for name, count in used.items()})
            if reply.failed:
                self.failures.append(str(reply.error))
            yield reply

    def _check_saved_replies(self, calls: Sequence[Call], sampling: Sampling) -> None:
        """Do this once, at the first calls that an earlier command has saved."""
        reused = {}
        for call in calls if self._saved else ():
            with suppress(UnusableRow):
                if (key := key_of(self.model, call, sampling)) in self._saved and self._saved[key].was_saved:
                    reused[key] = call
        self._must_check_replies = not reused
        if reused and has_other_weights(self.model, reused, sampling, self._saved):
            raise UserError(
                f"{self.name} no longer gives the replies in {self._saved.folder}, so its weights seem to have "
                "changed. Delete that folder, or choose another --out. If they haven't, give --no-check_replies"
            )

    def describe_usage(self) -> str:
        text = "{new_calls:,} calls"
        if self.usage["new_prompt_tokens"]:  # some servers don't count them
            text += " used {new_prompt_tokens:,} prompt and {new_completion_tokens:,} completion tokens"
        saved = self.usage["calls"] - self.usage["new_calls"]
        return f"{self.name}: {text.format_map(self.usage)}; {saved:,} saved replies were reused"

    def server_error(self) -> UserError:
        return UserError(
            f"{self.name}: the server failed {len(self.failures)} calls, which the same command will try again. "
            f"The first: {self.failures[0]}"
        )

    def why_nothing_parsed(self, reply: str, expected: str = "") -> str:
        patterns = " or ".join(dict.fromkeys((self.verdict_format.patterns or {}).values()))
        tags = "<answer>N</answer> for each response, with N from 1 to 10, after any </think>"
        return (
            f"none of {self.name}'s verdicts parsed. One is {excerpt(reply)!r}, and the format expected is "
            f"{patterns or expected or tags}. If it was cut off, raise --max_response_tokens. For another format, "
            f"give a `pattern` in --prompts. It may know only cases of {self.at_once} responses"
        )

    def complain(self, message: str) -> None:
        """Stop, unless the model is on this disk. A checkpoint may simply not have learnt the format yet."""
        if not self.is_local:
            raise UserError(message)
        warn(message)


def _open(name: str, key: str, options: JudgeOptions) -> tuple[Model, dict[str, Any], dict[str, Any]]:
    """Return the model, its judge.json and its run's config. A server needs no torch, and a local model no openai."""
    if not options.endpoint:
        from pj.inference.local import LocalModel

        local = LocalModel(name, options)
        return local, local.weights.judge_config(), local.run
    from pj.inference.server import SYSTEM_TURN, ServerModel

    for option in ("base", "base_adapter", "stop_loops", "vllm_args"):
        if getattr(options, option):
            raise UserError(f"--{option} is for a local model, and can't be given with --endpoint")
    model = ServerModel(name, options.endpoint, key, options)
    if not Path(name).is_dir():
        return model, {}, {}
    from pj.inference.local import describe_served

    trained, run, weights_digest, lacks_system_turn = describe_served(name)
    model.identity += weights_digest + " system_in_user" * lacks_system_turn
    model.refused |= {SYSTEM_TURN} if lacks_system_turn else set()
    return model, trained, run


def _read(rows: Iterable[dict[str, Any] | Case], columns: Columns) -> list[Case | Verdict]:
    """A row that can't be read gives a Verdict with the error."""
    reader = RowReader(columns)
    read: list[Case | Verdict] = []
    for number, row in enumerate(rows):
        try:
            read.append(row if isinstance(row, Case) else reader.case(row, number, where=f"case {number}"))
        except UnusableRow as reason:
            read.append(Verdict(row.get("id", number) if isinstance(row, dict) else number, error=str(reason)))
    if reader.seen:
        reader.report("the cases")
    pinned = iter(pinned_by_closing_line([case for case in read if isinstance(case, Case)]))
    return [next(pinned) if isinstance(case, Case) else case for case in read]


def _row(question: Question, images: Images, options: dict[str, Any]) -> dict[str, Any]:
    """Make a row, and take its fields out of `options`."""
    fields: dict[str, Any] = {name: options.pop(name) for name in ("rubric", "reference") if name in options}
    return {"question": question, "images": selection.listed(images), **fields}


def _orders(case: Case, count: int, shuffle: bool) -> Iterator[Order]:
    if not case.size:
        raise UnusableRow("it has no responses to judge")
    start = list(range(case.size))
    if shuffle and case.can_move:
        start = permutation(case.size, case.id, case.question, *sorted(case.responses))
    return islice(rotations_first(tuple(start)), count)
