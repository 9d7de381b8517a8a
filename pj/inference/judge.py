"""The Judge that sample.py, evaluate.py and your own programs share: a local model, or one on a server."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pj.case import SYSTEM_MESSAGES, Case, chat_messages
from pj.data.cases import split_prompt
from pj.data.columns import Columns, parse_columns
from pj.data.images import ImageSource
from pj.data.orders import rotations_first
from pj.data.prompts import asking_for, read_prompts
from pj.data.rows import case_from_row
from pj.engines import Sampling
from pj.inference import selection
from pj.inference.calls import PAPER_MAX_TOKENS, Call, Model, Reply, SavedReplies, ask, judge_sampling
from pj.inference.expected import TOP_LOGPROBS
from pj.inference.options import JudgeOptions
from pj.inference.verdicts import Verdict, from_replies
from pj.reward import REWARDS
from pj.runtime.errors import UnusableRow, UserError, excerpt, warn
from pj.runtime.ranks import permutation, seed_for
from pj.runtime.settings import describe

Question = str | list[dict[str, Any]]  # or chat messages that end with it
Images = ImageSource | str | Sequence[ImageSource | str]


class Judge:
    """Judges with the system messages, verdict format, image size and response limit of the model's training."""

    def __init__(self, ckpt: str | Path, *, replies: str | Path | None = None, **keywords: Any) -> None:
        """The model's replies are saved in the folder `replies`. The other keywords are JudgeOptions' fields."""
        paths_as_text = {key: str(value) if isinstance(value, Path) else value for key, value in keywords.items()}
        try:
            options = JudgeOptions.model_validate(paths_as_text, strict=False)
        except ValidationError as error:
            raise UserError(describe(error)) from None
        self.name = str(ckpt)
        self.expected = options.expected
        self._prompts = read_prompts(options.prompts)
        self.usage: Counter[str] = Counter()  # calls and tokens: in all, and those that weren't saved from before
        self._saved = SavedReplies(Path(replies) if replies else None)
        self.run: dict[str, Any] = {}  # the config of the training run, if known
        self.address: str | None = None  # of its server, without any key
        self.failures: list[str] = []  # the server's, one for each call
        self.model: Model
        judge_config = self._load(options) if options.endpoint is None else self._connect(options.endpoint, options)

        self._system_messages = SYSTEM_MESSAGES | judge_config.get("system_messages", {})
        self.verdict_format = self._prompts.verdict_format(judge_config)
        if not self.verdict_format.thinking:
            self._system_messages = asking_for(self.verdict_format, self._system_messages)
        replaced = judge_config.get("replaces_rows_messages", ())  # in training, by its `prompts`
        self._overrides = {task: self._system_messages[task] for task in replaced} | self._prompts.messages
        # How many responses it was shown in training. For an export that doesn't say, its run's reward may.
        reward = REWARDS.get(self.run.get("reward", ""))
        self.at_once: int = judge_config.get("responses") or (reward and reward.responses) or 3
        self.max_tokens: int = options.max_response_tokens or judge_config.get("max_response_tokens", PAPER_MAX_TOKENS)

    def _load(self, options: JudgeOptions) -> dict[str, Any]:
        """Set up a local model, and return its judge.json."""
        from pj.inference.local import LocalModel  # only here, since a server needs no transformers
        from pj.models.weights import locate

        weights, self.run = locate(self.name, options.base, options.base_adapter)
        self.model = LocalModel(weights, self.run, options)
        return weights.judge_config()

    def _connect(self, endpoint: str, options: JudgeOptions) -> dict[str, Any]:
        """Set up a served model. Return its judge.json, if it is served under the name of a local folder."""
        from pj.inference.server import ServerModel  # only here, since a local model needs no openai

        if options.base or options.base_adapter:
            raise UserError("--base and --base_adapter are for a local adapter: a server has its own weights")
        if options.stop_loops:
            raise UserError("--stop_loops is for a local model. On a server, lower --max_response_tokens instead")
        if options.vllm_args:
            raise UserError("--vllm_args is for a local model. Give a server its arguments when you start it")
        model = ServerModel(self.name, endpoint, options)
        self.model = model
        self.address = model.endpoint.address
        if not Path(self.name).is_dir():
            return {}
        from pj.inference.local import describe_served

        judge_config, self.run, weights_digest, model.lacks_system_turn = describe_served(self.name)
        model.identity += weights_digest + " system_in_user" * model.lacks_system_turn
        return judge_config

    def score(self, question: Question, response: str, images: Images = (), **options: Any) -> Verdict:
        return self.rank(question, [response], images, **options)

    def compare(self, question: Question, first: str, second: str, images: Images = (), **options: Any) -> Verdict:
        return self.rank(question, [first, second], images, **options)

    def rank(self, question: Question, responses: Sequence[str], images: Images = (), **options: Any) -> Verdict:
        """Takes a `rubric`, a `reference`, and the options of `judge`. Raises UserError if the case can't be judged."""
        [verdict] = self.judge([_row(question, images, options) | {"responses": _listed(responses)}], **options)
        if verdict.error:
            raise UserError(f"the case can't be judged: {verdict.error}")
        return verdict

    def best(
        self, question: Question, responses: Sequence[str], images: Images = (), at_once: int = 0, **options: Any
    ) -> int:
        """The index of the best of any number of responses. Takes the options of `rank`."""
        row = _row(question, images, options)
        return selection.best(lambda cases: self.judge(cases, **options), row, responses, at_once or self.at_once)

    def reward(
        self, prompts: Sequence[Any], completions: Sequence[Any], at_once: int = 0, **columns: Any
    ) -> list[float | None]:
        """A reward function for TRL: each completion's mean score, or None with a warning if it got no verdict."""
        if hasattr(self.model, "warn_if_sharing_gpu"):
            self.model.warn_if_sharing_gpu()
        return selection.rewards(self.judge, prompts, completions, columns, at_once or self.at_once)

    def judge(
        self,
        cases: Iterable[dict[str, Any] | Case],
        *,
        orders: int = 1,
        samples: int = 1,
        temperature: float | None = None,
        seed: int = 0,
        progress: bool = False,
        columns: Columns = None,
    ) -> Iterator[Verdict]:
        """A verdict per case, in order: the mean of `samples` votes on each of `orders` orders of its responses."""
        temperature = float(samples > 1) if temperature is None else temperature
        if min(orders, samples) < 1 or temperature < 0 or (samples > 1 and not temperature):
            raise UserError("orders and samples must be 1 or more, and several samples need a temperature above 0")
        plans: list[tuple[Case, list[list[int]]] | Verdict] = []
        calls = []
        named = parse_columns(columns)
        for number, row in enumerate(cases):
            try:
                where = f"case {number}"
                case = row if isinstance(row, Case) else case_from_row(row, number, Path(), where, named, True)
                reordered = _reorderings(case, orders)
            except UnusableRow as reason:
                plans.append(Verdict(_id_of(row, number), error=str(reason)))
                continue
            plans.append((case, [order for order, _ in reordered for _ in range(samples)]))
            for order, shown in reordered:
                calls += [self.call(shown, seed_for(seed, case.id, *order, n)) for n in range(samples)]
        replies = self.ask(calls, judge_sampling(temperature, self.max_tokens), self.name if progress else "")
        for plan in plans:
            if isinstance(plan, Verdict):
                yield plan
            else:
                case, shown_in = plan
                verdict = from_replies(case, shown_in, list(islice(replies, len(shown_in))), self.verdict_format)
                yield replace(verdict, row=case.row)
        next(replies, None)  # exhaust the generator, so that every rank reaches its all_gather

    def call(self, case: Case, seed: int = 0, open_thinking: bool = True, system: str | None = None) -> Call:
        """`system` is a benchmark's own message, which only --prompts replaces."""
        overrides = self._prompts.messages if system else self._overrides
        messages = chat_messages(replace(case, system=system or case.system), self._system_messages, overrides)
        thinks = self.verdict_format.thinking
        return Call(messages, case.images, seed, open_thinking and thinks, case.where, skip_thinking=not thinks)

    def ask(
        self, calls: Sequence[Call], sampling: Sampling, task: str, counted: set[str] | None = None
    ) -> Iterator[Reply]:
        """Identical calls count once in `usage`. To extend that over several batches, give each the same `counted`."""
        counted = set() if counted is None else counted
        if self.expected:
            sampling = replace(sampling, top_logprobs=TOP_LOGPROBS)
        for reply in ask(self.model, calls, sampling, self._saved, task):
            if reply.key not in counted and (any(reply.tokens) or not reply.error):
                counted.add(reply.key)
                used = dict(zip(("calls", "prompt_tokens", "completion_tokens"), (1, *reply.tokens), strict=True))
                self.usage.update(used | {f"new_{name}": count * (not reply.was_saved) for name, count in used.items()})
            if reply.failed:
                self.failures.append(str(reply.error))
            yield reply

    def server_error(self) -> UserError:
        return UserError(
            f"{self.name}: nothing to score, as the server at {self.address} failed {len(self.failures)} calls. "
            f"The first: {self.failures[0]}"
        )

    def complain_of_format(self, reply: str, expected: str | None = None) -> None:
        """For when no verdict has parsed. A checkpoint on this disk may simply not have learnt the format yet."""
        self.complain(self.format_complaint(reply, expected))

    def complain(self, message: str) -> None:
        if self.address and not Path(self.name).is_dir():
            raise UserError(message)
        warn(message)

    def format_complaint(self, reply: str, expected: str | None) -> str:
        if patterns := self.verdict_format.patterns:
            expected = f"the `pattern` of its prompts, {' or '.join(dict.fromkeys(patterns.values()))}"
        message = (
            f"none of {self.name}'s verdicts parsed. One is {excerpt(reply)!r}, and the format expected is "
            f"{expected or '<answer>N</answer> for each response, with N from 1 to 10, after any </think>'}. "
            "If it was cut off, raise --max_response_tokens. For another format, give a `pattern` in --prompts"
        )
        if self.at_once == 1:
            message += ". It was trained to score one response at a time, so give it no more in a case"
        return message

    def describe_usage(self) -> str:
        text = "{new_calls:,} calls used {new_prompt_tokens:,} prompt and {new_completion_tokens:,} completion tokens"
        saved = self.usage["calls"] - self.usage["new_calls"]
        reused = f"; {saved:,} saved replies were reused" if saved else ""
        return f"{self.name}: {text.format_map(self.usage)}{reused}"


def _row(question: Question, images: Images, options: dict[str, Any]) -> dict[str, Any]:
    """Takes the case's own fields out of `options`."""
    guides: dict[str, Any] = {name: options.pop(name) for name in ("rubric", "reference") if name in options}
    return {"question": question, "images": _listed(images), **guides}


def _listed(values: Any) -> Any:
    """numpy's and pandas' sequences become lists."""
    return values.tolist() if hasattr(values, "tolist") and getattr(values, "ndim", 1) == 1 else values


def _id_of(row: Any, number: int) -> str | int:
    return row.id if isinstance(row, Case) else row.get("id", number) if isinstance(row, dict) else number


def _reorderings(case: Case, count: int) -> list[tuple[list[int], Case]]:
    """`count` orders of the responses. If the given order is the label, they begin with a shuffled one."""
    if not case.size:
        raise UnusableRow("it has no responses to judge")
    given = tuple(range(case.size))
    start = given
    if case.order_is_label:
        start = tuple(permutation(case.size, case.id, case.question, *sorted(case.responses)))
    orders = islice(rotations_first(start), count)
    return [(list(order), case if order == given else split_prompt(case).select(order)) for order in orders]
