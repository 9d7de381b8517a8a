"""The Judge that sample.py, evaluate.py and your own programs share: a local model, or one on a server."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, product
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
from pj.inference.calls import PAPER_MAX_TOKENS, Call, Caller, Model, Reply, judge_sampling
from pj.inference.expected import TOP_LOGPROBS
from pj.inference.options import JudgeOptions
from pj.inference.verdicts import Verdict, combine, read_scores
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
        self.model = _open(self.name, api_key, self.options)
        self.run = self.model.run
        self.fingerprint = digest(self.model.identity.split()[0].encode())[:16]  # of its weights, or its served name
        must_check = self.options.check_replies and bool(self.options.endpoint)
        self._caller = Caller(self.model, Path(replies) if replies else None, must_check)

        trained = self.model.trained
        self.verdict_format = self.prompts.verdict_format(trained)
        self._system_messages = self.verdict_format.reworded(SYSTEM_MESSAGES | trained.get("system_messages", {}))
        replaced = trained.get("replaces_rows_messages", ())  # by its `prompts`
        self._overrides = {task: self._system_messages[task] for task in replaced} | self.prompts.messages
        self.at_once: int = trained.get("responses") or (2 if self.run.get("reward") == "pair" else 3)
        self.trained_size = self.at_once if trained else 1  # a judge that we trained may know no smaller case
        self.max_tokens: int = self.options.max_response_tokens or trained.get("max_response_tokens", PAPER_MAX_TOKENS)
        rates = self.at_once == 1 or self.run.get("reward") == "rating"
        ratings = self.verdict_format.ratings or (self.verdict_format.scale if rates else ())
        self.ratings = list(ratings) or None  # what the ends of its scale stand for, if it was trained on ratings

        self.usage: Counter[str] = Counter()  # calls and tokens
        self.new_usage: Counter[str] = Counter()  # the same, without the replies that an earlier command saved
        self.failures: dict[str, str] = {}  # the server's error for each failed call, by the call's key
        self._counted: set[str] = set()
        self._rewardless_calls = 0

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
        scorer = self._scorer(at_once, {})
        rewards, has_failed = selection.rewards(scorer, prompts, completions, columns)
        self._rewardless_calls = self._rewardless_calls + 1 if has_failed else 0
        if self._rewardless_calls >= MAX_REWARDLESS_CALLS:
            raise UserError(f"no completion has had a reward in {MAX_REWARDLESS_CALLS} calls: {scorer.problem}")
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
        read, errors = _read(cases, columns)
        if shuffle:
            require_fair_positions(read)
        calls = []
        shown = {}  # for each case, the order of each of its votes
        for number, case in enumerate(read):
            try:
                votes = list(product(_orders(case, orders, shuffle), range(samples)))
                calls += [self.call(case.select(order), seed_for(seed, case.id, *order, n)) for order, n in votes]
                shown[number] = [order for order, _ in votes]
            except UnusableRow as reason:
                errors.setdefault(number, str(reason))
        replies = self.ask(calls, judge_sampling(temperature, self.max_tokens), self.name if progress else "")
        for number, case in enumerate(read):
            if number in errors:
                yield Verdict(case.id, error=errors[number])
            else:
                yield combine(case, shown[number], list(islice(replies, len(shown[number]))), self.verdict_format)

    def call(self, case: Case, seed: int = 0, open_thinking: bool = True, system: str | None = None) -> Call:
        """`system` is a benchmark's own message, which only --prompts replaces."""
        overrides = self.prompts.messages if system else self._overrides
        messages = chat_messages(replace(case, system=system or case.system), self._system_messages, overrides)
        thinking = (open_thinking or None) if self.verdict_format.thinking else False
        return Call(messages, case.images, seed, thinking, case.where)

    def ask(self, calls: Sequence[Call], sampling: Sampling, task: str) -> Iterator[Reply]:
        if self.options.expected:
            sampling = replace(sampling, top_logprobs=TOP_LOGPROBS)
        for reply in self._caller.ask(calls, sampling, task):
            if reply.key not in self._counted and (any(reply.tokens) or not reply.error):
                self._counted.add(reply.key)
                used = Counter(calls=1, prompt_tokens=reply.tokens[0], completion_tokens=reply.tokens[1])
                self.usage.update(used)
                if not reply.was_saved:
                    self.new_usage.update(used)
            if reply.failed:
                self.failures[reply.key] = str(reply.error)
            yield reply

    def describe_usage(self) -> str:
        new = self.new_usage
        text = f"{self.name}: {new['calls']:,} calls"
        if new["prompt_tokens"]:  # some servers don't count them
            text += f" used {new['prompt_tokens']:,} prompt and {new['completion_tokens']:,} completion tokens"
        return f"{text}; {self.usage['calls'] - new['calls']:,} saved replies were reused"

    def server_error(self) -> UserError:
        return UserError(
            f"{self.name}: the server failed {len(self.failures)} calls, which the same command will try again. "
            f"The first: {next(iter(self.failures.values()))}"
        )

    def why_nothing_parsed(self, reply: str, responses: int, expected: str = "") -> str:
        example = f"none of {self.name}'s verdicts parsed. One is {excerpt(reply)!r}"
        sizes = [size for size in (1, 2, 3) if read_scores(Reply(reply, complete=True), size, self.verdict_format)[0]]
        if sizes and responses and responses not in sizes:
            return (
                f"{example}, which has the format, but is not a verdict on {responses} responses. "
                "If the judge takes only one or two responses per call, evaluate it with --at_once 1 or 2"
            )
        patterns = " or ".join(dict.fromkeys((self.verdict_format.patterns or {}).values()))
        tags = "<answer>N</answer> for each response, with N from 1 to 10, after any </think>"
        return (
            f"{example}, and the format expected is {patterns or expected or tags}. If the reply was cut off, "
            "raise --max_response_tokens. For another format, give a `pattern` in --prompts"
        )

    def complain(self, message: str) -> None:
        """Stop, unless the model is on this disk. A checkpoint may simply not have learnt the format yet."""
        if self.options.endpoint and not Path(self.name).is_dir():
            raise UserError(message)
        warn(message)


def _open(name: str, api_key: str | None, options: JudgeOptions) -> Model:
    """A server needs no torch, and a local model no openai, so each is imported only when it is used."""
    if not options.endpoint:
        from pj.inference.local import LocalModel

        return LocalModel(name, options)
    from pj.inference.server import ServerModel

    key = os.environ.get("OPENAI_API_KEY", "") if api_key is None else api_key
    return ServerModel(name, options.endpoint, key.strip(), options)


def _read(rows: Iterable[dict[str, Any] | Case], columns: Columns) -> tuple[list[Case], dict[int, str]]:
    """A row that can't be read gives an empty case, and an error under its number."""
    reader = RowReader(columns)
    cases = []
    errors = {}
    for number, row in enumerate(rows):
        try:
            cases.append(row if isinstance(row, Case) else reader.case(row, number, where=f"case {number}"))
        except UnusableRow as reason:
            cases.append(Case(row.get("id", number) if isinstance(row, dict) else number))
            errors[number] = str(reason)
    if reader.seen:
        reader.report("the cases")
    return pinned_by_closing_line(cases), errors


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
