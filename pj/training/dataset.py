"""Which rows a run can use, and how many steps they make."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from pj.case import Case
from pj.config import Config
from pj.data.cases import Skipped, only_the_best, require_usable, untied
from pj.data.images import ImageSpool, by_digest, load_image
from pj.data.orders import closing_line, in_orders
from pj.data.rewards import fitted_to, reward_of
from pj.data.rows import as_list, read_cases
from pj.data.verdict_format import VerdictFormat
from pj.models.prompt import PromptEncoder
from pj.reward import TIE
from pj.runtime import ranks
from pj.runtime.errors import UnusableRow, UserError, warn
from pj.runtime.user_functions import takes

IDENTICAL = "its label prefers one of two identical responses"


@dataclass
class Dataset:
    train: list[Case]
    validation: list[Case]  # each case in all of its `orders`
    skipped: list[Skipped]
    config: Config
    with_identical: list[Case]  # `train` as older versions had it, for resuming their runs; empty if it is the same
    verdict_format: VerdictFormat  # for ratings, fitted to the training rows' range
    prompt_tokens: float  # the mean over the rows that this rank has checked, or 0 if there was no tokenizer

    @property
    def steps(self) -> int:
        prompts = len(self.train) * self.config.orders
        steps = self.config.epochs * (prompts // self.config.prompts_per_step)  # drops the last partial batch
        return steps if self.config.max_steps is None else min(steps, self.config.max_steps)

    @property
    def max_images(self) -> int:
        return max(len(case.images) for case in self.train + self.validation)


def responses_shown(cases: list[Case], config: Config) -> int:
    """The most responses that a prompt holds."""
    limit = reward_of(config.reward).responses
    return max(min(case.size, limit or case.size) for case in cases)


def fingerprint(cases: list[Case]) -> str:
    """Changes with the rows or their order, but not if their folder moves."""
    digest = hashlib.sha256()
    for case in cases:
        images = [image.name if isinstance(image, Path) else image.file_bytes for image in case.images]  # type: ignore[union-attr]
        row = (case.id, case.question, case.responses, case.messages, case.ranking, case.ground_truth, images)
        guides = (case.history, case.rubric, case.reference)
        digest.update(ascii(row + guides if any(guides) else row).encode())
    return digest.hexdigest()


def targets_fingerprint(cases: list[Case]) -> str:
    """Changes with what SFT reads besides."""
    return hashlib.sha256(ascii([(case.completion, case.answer, case.system) for case in cases]).encode()).hexdigest()


def images_fingerprint(cases: list[Case]) -> str:
    """Changes with the images' content. The ranks share the reading."""
    rows = ranks.shard(list(enumerate(cases)))
    digests = ranks.all_gather([(row, list(by_digest(case.images))) for row, case in rows])
    return hashlib.sha256(repr(sorted(digests)).encode()).hexdigest()


def without_guides(case: Case) -> Case:
    """Drop the fields that older versions didn't read, for resuming a run that one of them began."""
    return replace(case, history=(), rubric=None, reference=None)


def checked_prompt_tokens(case: Case, config: Config, encoder: PromptEncoder | None) -> int:
    """Raise UnusableRow if the case makes no prompt. A dry run may lack the encoder: then only the images are read."""
    if encoder is None:
        for image in case.images:
            load_image(image)
        return 0
    prompt = encoder.prompt(case)
    encoder.check_length(prompt, config.max_prompt_tokens)
    return len(prompt.tokens)


def load_dataset(config: Config, encoder: PromptEncoder | None, verdict_format: VerdictFormat) -> Dataset:
    lengths = []

    def check(case: Case) -> None:
        _check_target(case, config, verdict_format)
        in_orders(case, config.orders)  # a finished prompt may not allow it
        lengths.append(checked_prompt_tokens(case, config, encoder))

    def load(sources: str | list[str] | None, split: str) -> tuple[list[Case], list[Skipped]]:
        return usable_cases(sources, split, check, config) if sources else ([], [])

    usable, skipped = load(config.train_data, "train")
    train = [case for case in usable if not prefers_a_copy(case)]
    skipped += [Skipped(case.where, IDENTICAL) for case in usable if prefers_a_copy(case)]
    if len(train) < len(usable):
        require_usable(str(config.train_data), len(train), skipped)
        warn(f"{config.train_data}: {len(usable) - len(train)} rows are skipped for this reason: {IDENTICAL}")
    if len(train) * config.orders < config.prompts_per_step:
        raise UserError(
            f"{config.train_data}: {len(train)} usable rows can't fill a step of {config.prompts_per_step} prompts. "
            "Lower prompts_per_step and prompts_per_update"
        )
    unranked = sum(case.ranking is None and case.ground_truth is None for case in train)
    if unranked and callable(config.reward):
        ranks.print0(
            f"{unranked} training rows have no ranking. The reward reads the case, so it gets them with no target"
        )
    validation, also_skipped = load(config.val_data, "validation")
    if repeated := _count_repeated(validation, train):
        warn(f"{repeated} of the {len(validation)} validation cases are also training cases, which flatters best/")
    validation = [only_the_best(case, reward_of(config.reward).responses) for case in validation]
    if config.orders > 1:
        refuse_closing_line(train, config.train_data)
        refuse_closing_line(validation, config.val_data)
    validation = [case.shuffled("validation", row) for row, case in enumerate(validation)]
    validation = [shown for case in validation for shown in in_orders(case, config.orders)]
    if config.reward == "rating":
        verdict_format = fitted_to(train, verdict_format)
    with_identical = usable if len(usable) > len(train) else []
    prompt_tokens = fmean(lengths or [0])
    return Dataset(train, validation, skipped + also_skipped, config, with_identical, verdict_format, prompt_tokens)


def prefers_a_copy(case: Case) -> bool:
    return len(set(zip(case.responses, case.ranks or (), strict=False))) > len(set(case.responses))


def _count_repeated(validation: list[Case], train: list[Case]) -> int:
    """Count the validation cases with a training case's texts and images. Only those with its texts are hashed."""

    def texts(case: Case) -> tuple[object, ...]:
        return case.question, case.history, case.messages, frozenset(case.responses)

    def keys(cases: list[Case], among: set[tuple[object, ...]]) -> list[tuple[object, ...]]:
        return [(texts(case), *by_digest(case.images)) for case in cases if texts(case) in among]

    shared = set(map(texts, validation)) & set(map(texts, train))
    trained = set(keys(train, shared))
    return sum(key in trained for key in keys(validation, shared))


def usable_cases(
    sources: str | list[str],
    split: str,
    check: Callable[[Case], object],
    config: Config,
    prepare: Callable[[Case], Case] = untied,
) -> tuple[list[Case], list[Skipped]]:
    """Check every row up front, split across the ranks, so that a bad one can't end the run hours later."""
    found, skipped = read_cases(sources, split, ImageSpool(), takes(config.reward, "case"), config.columns)
    cases = []
    for case in found:
        try:
            cases.append(prepare(case))
        except UnusableRow as reason:
            skipped.append(Skipped(case.where, str(reason)))
    source = ", ".join(as_list(sources))
    failures = []
    for row in ranks.shard(range(len(cases))):
        try:
            check(cases[row])
        except UnusableRow as reason:
            failures.append((row, str(reason)))
    reasons = dict(sorted(ranks.all_gather(failures)))
    skipped += [Skipped(cases[row].where, reason) for row, reason in reasons.items()]
    usable = [case for row, case in enumerate(cases) if row not in reasons]
    require_usable(source, len(usable), skipped)
    ranks.print0(f"{source}: {len(usable)} usable {split} rows, {len(skipped)} skipped")
    for example in skipped[:5]:
        ranks.print0(f"  skipped {example}")
    return usable, skipped


def refuse_closing_line(cases: list[Case], source: str | list[str] | None) -> None:
    """Refuse finished prompts whose last response can't be told from an instruction that follows it."""
    if line := closing_line(cases):
        raise UserError(
            f"{source}: every finished prompt ends in {line!r:.100}, which would move with its last response when the "
            "order changes. Put that line before the responses, or give rows with `question` and `responses`"
        )


def _check_target(case: Case, config: Config, verdict_format: VerdictFormat) -> None:
    if config.reward == "rating":
        if case.size != 1 or case.rating is None:
            raise UnusableRow("the rating reward needs one response, and a number as its `rating`")
        return
    if case.ranking is None and case.ground_truth is None and not takes(config.reward, "case"):
        if case.places:
            raise UnusableRow("all of its responses are tied")
        if case.size == 1 and case.rating is not None:
            raise UnusableRow("it has a `rating` of one response, which needs reward = 'rating'")
        raise UnusableRow(f"it has no `{'reward_model.ground_truth' if case.messages else 'ranking'}` to train on")
    if callable(config.reward):
        return
    if case.ranking is None:
        raise UnusableRow(
            f"its ground truth {case.ground_truth!r:.60} is not a ranking of its responses, such as 'BAC'; "
            "it needs a reward function of your own"
        )
    if case.size < 2:
        raise UnusableRow(f"the {config.reward} reward needs two responses or more")
    if config.reward == "ranking" and case.ranking == TIE:
        raise UnusableRow("its two responses are tied, which needs reward = 'pair'")
    if config.reward == "ranking" and len(set(verdict_format.levels(case.size))) < case.size:
        raise UnusableRow(f"a verdict in this format can't rank its {case.size} responses: set reward = 'pair'")
    check_size(case, config)


def check_size(case: Case, config: Config) -> None:
    """Refuse a finished prompt with more responses than the reward takes, since it can't be cut down."""
    shown = reward_of(config.reward).responses
    if shown and case.messages and case.size > shown:
        raise UnusableRow(f"its finished prompt holds {case.size} responses; it needs reward = 'ranking'")
