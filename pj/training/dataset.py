"""Which rows a run can use, and how many steps they make."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean

from pj.case import Case
from pj.config import Config
from pj.data.cells import as_list
from pj.data.rows import read_cases
from pj.data.verdict_format import VerdictFormat
from pj.images import by_digest, load_image
from pj.models.prompt import PromptEncoder
from pj.ranking import TIE
from pj.runtime import ranks
from pj.runtime.errors import Skipped, UnusableRow, UserError, require_usable, warn
from pj.runtime.user_functions import parameters_of


@dataclass
class Dataset:
    train: list[Case]
    validation: list[Case]  # each case in all of its `orders`
    skipped: list[Skipped]
    config: Config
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


def load_dataset(config: Config, encoder: PromptEncoder | None, verdict_format: VerdictFormat) -> Dataset:
    lengths = []

    def check(case: Case) -> None:
        _require_label(case, config, verdict_format)
        case.in_orders(config.orders)  # a finished prompt may not allow it
        lengths.append(checked_prompt_tokens(case, config, encoder))

    def check_for_training(case: Case) -> None:
        require_distinct_responses(case)
        check(case)

    train, skipped = usable_cases(config.train_data, "train", check_for_training, config)
    if len(train) * config.orders < config.prompts_per_step:
        raise UserError(
            f"{config.train_data}: {len(train)} usable rows can't fill a step of {config.prompts_per_step} prompts. "
            "Lower prompts_per_step and prompts_per_update"
        )
    held_out, also_skipped = usable_cases(config.val_data, "validation", check, config) if config.val_data else ([], [])
    if repeated := _count_repeated(held_out, train):
        warn(f"{repeated} of the {len(held_out)} validation cases are also training cases, which flatters best/")
    validation = []
    for row, case in enumerate(held_out):
        shown = case if case.finished else case.best(config.responses_shown).shuffled("validation", row)
        validation += shown.in_orders(config.orders)
    if config.reward == "rating":
        verdict_format = fitted_to_ratings(train, verdict_format)
    return Dataset(train, validation, skipped + also_skipped, config, verdict_format, fmean(lengths or [0]))


def usable_cases(
    sources: str | list[str],
    split: str,
    check: Callable[[Case], object],
    config: Config,
    convert: Callable[[Case], Case] = Case.without_ties,  # of responses that tie, training keeps only the first
) -> tuple[list[Case], list[Skipped]]:
    """Check every row up front, shared among the ranks, so that a bad one can't end the run hours later."""
    found, skipped = read_cases(sources, split, config.columns, may_lack_columns=sources != config.train_data)
    failures = []
    for row in ranks.shard(range(len(found))):
        try:
            check(convert(found[row]))
        except UnusableRow as reason:
            failures.append((row, str(reason)))
    reasons = dict(sorted(ranks.all_gather(failures)))
    skipped += [Skipped(found[row].where, reason) for row, reason in reasons.items()]
    usable = [convert(case) for row, case in enumerate(found) if row not in reasons]
    source = ", ".join(as_list(sources))
    require_usable(source, len(usable), skipped)
    examples = "".join(f"\n  skipped {row}" for row in skipped[:5])
    ranks.print0(f"{source}: {len(usable)} usable {split} rows, {len(skipped)} skipped{examples}")
    return usable, skipped


def checked_prompt_tokens(case: Case, config: Config, encoder: PromptEncoder | None) -> int:
    """Raise UnusableRow if the case makes no prompt. A dry run may lack the encoder: then only the images are read."""
    if config.responses_shown and case.finished and case.size > config.responses_shown:
        raise UnusableRow(f"its finished prompt holds {case.size} responses; it needs reward = 'ranking'")
    if encoder is None:
        for image in case.images:
            load_image(image)
        return 0
    prompt = encoder.prompt(case)
    encoder.check_length(prompt, config.max_prompt_tokens)
    return len(prompt.tokens)


def require_distinct_responses(case: Case) -> None:
    if not case.finished and len(set(zip(case.responses, case.places, strict=False))) > len(set(case.responses)):
        raise UnusableRow("its label prefers one of two identical responses")


def most_responses(cases: list[Case], config: Config) -> int:
    """Count the most responses that a prompt holds."""
    return max(min(case.size, config.responses_shown or case.size) for case in cases)


def fingerprint(cases: list[Case]) -> str:
    """Hash the rows as they are stored, with their images. The ranks share the work, so all must call this."""
    mine = [(i, ascii((case.row, list(by_digest(case.images))))) for i, case in ranks.shard(list(enumerate(cases)))]
    digests = ranks.all_gather([(i, hashlib.sha256(text.encode()).hexdigest()) for i, text in mine])
    return hashlib.sha256(repr(sorted(digests)).encode()).hexdigest()


def fitted_to_ratings(cases: list[Case], verdict_format: VerdictFormat) -> VerdictFormat:
    """Stretch the ratings' range onto the judge's scale, unless they seem to be on that scale already."""
    lowest, *_, highest = sorted(2 * [case.rating for case in cases if case.rating is not None])
    if lowest == highest:
        raise UserError(f"every training row has the rating {lowest:g}, so there is nothing to learn")
    low, high = verdict_format.ratings or verdict_format.scale
    are_verdicts = all(case.verdict and case.verdict.is_label for case in cases)
    fills_scale = highest == high or highest - lowest >= (high - low) / 2  # 1 to 5 isn't meant as part of 1 to 10
    if lowest < low or highest > high or not (fills_scale or are_verdicts):
        verdict_format = replace(verdict_format, ratings=[lowest, highest])
    scores = " to ".join(f"{verdict_format.score_for(rating):g}" for rating in (lowest, highest))
    ranks.print0(f"the ratings, from {lowest:g} to {highest:g}, are the judge's scores from {scores}")
    return verdict_format


def _count_repeated(validation: list[Case], train: list[Case]) -> int:
    """Count the validation cases with a training case's texts and images. Only those with its texts are hashed."""

    def texts(case: Case) -> tuple[object, ...]:
        return case.question, case.history, frozenset(case.responses)

    shared = set(map(texts, validation)) & set(map(texts, train))
    trained = {(texts(case), *by_digest(case.images)) for case in train if texts(case) in shared}
    return sum(texts(case) in shared and (texts(case), *by_digest(case.images)) in trained for case in validation)


def _require_label(case: Case, config: Config, verdict_format: VerdictFormat) -> None:
    if config.reward == "rating":
        if case.size != 1 or case.rating is None:
            raise UnusableRow("the rating reward needs one response, and a number as its `rating`")
    elif callable(config.reward):
        if not case.ranking and case.ground_truth is None and "case" not in parameters_of(config.reward):
            raise UnusableRow("it has no `ranking` or ground truth, and the reward doesn't take the `case`")
    elif case.size == 1:
        raise UnusableRow(f"the {config.reward} reward needs two responses or more; one needs reward = 'rating'")
    elif not case.ranking and case.ground_truth is not None:
        raise UnusableRow(f"its ground truth {case.ground_truth!r:.60} is not a ranking; it needs a reward of your own")
    elif not case.ranking:
        raise UnusableRow("it has no `ranking` to train on, or all of its responses are tied")
    elif config.reward == "ranking" and case.ranking == TIE:
        raise UnusableRow("its two responses are tied, which needs reward = 'pair'")
    elif config.reward == "ranking" and len(set(verdict_format.levels(case.size))) < case.size:
        raise UnusableRow(f"a verdict in this format can't rank its {case.size} responses: set reward = 'pair'")
