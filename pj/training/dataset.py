"""Which rows a run can use, and how many steps they make."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

from pj.case import Case
from pj.config import Config
from pj.data.finished_prompts import is_lopsided, require_fair_positions
from pj.data.rows import read_cases
from pj.data.verdict_format import VerdictFormat
from pj.images import by_digest, load_image
from pj.models.prompt import PromptEncoder
from pj.ranking import TIE
from pj.runtime import ranks
from pj.runtime.errors import LeftOut, Skipped, UnusableRow, UserError, require_few_skipped, warn
from pj.runtime.user_functions import parameters_of


@dataclass(frozen=True)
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


def load_dataset(
    config: Config, encoder: PromptEncoder | None, verdict_format: VerdictFormat, keeps_val_data: bool = False
) -> Dataset:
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
    held_out, repeats = _without_taught(held_out, train, config)
    if repeats and not held_out:
        problem = f"all {len(repeats)} validation cases in {config.val_data} are also trained on"
        if not keeps_val_data:  # a run that has already begun with this data must be able to finish
            raise UserError(f"{problem}. Hold some cases out of the training data, or set val_data to None")
        warn(f"{problem}, so the run goes on without validation")
    elif repeats:
        ranks.print0(f"{len(repeats)} validation cases are also trained on, and are left out")
    validation = []
    for row, case in enumerate(held_out):
        shown = case if case.finished else case.best(config.responses_shown).shuffled("validation", row)
        validation += shown.in_orders(config.orders)
    if config.reward == "rating":
        _refuse_outliers(train + held_out)
        verdict_format = fitted_to_ratings(train, verdict_format)
    skipped += also_skipped + repeats
    return Dataset(train, validation, skipped, config, verdict_format, fmean(lengths or [0]))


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
            failures.append((row, Skipped.of(found[row].where, reason)))
    unusable = dict(sorted(ranks.all_gather(failures)))
    skipped += unusable.values()
    usable = [convert(case) for row, case in enumerate(found) if row not in unusable]
    source = ", ".join(splits_of(found))
    require_few_skipped(source, len(usable), skipped, config.max_skipped)
    examples = "".join(f"\n  skipped {row}" for row in skipped[:5])
    ranks.print0(f"{source}: {len(usable)} usable {split} rows, {len(skipped)} skipped{examples}")
    return _with_fair_positions(usable), skipped


def splits_of(cases: list[Case]) -> list[str]:
    return list(dict.fromkeys(case.split for case in cases))


def _with_fair_positions(cases: list[Case]) -> list[Case]:
    """Finished prompts keep their order, unless their labels favour a position. Then they are shuffled, once."""
    finished = {row: case for row, case in enumerate(cases) if case.finished and case.completion is None}
    require_fair_positions(list(finished.values()))
    lopsided = [split for split in splits_of(cases) if is_lopsided([c for c in finished.values() if c.split == split])]
    for split in lopsided:
        ranks.print0(f"{split}: the best response mostly stands in the same position, so the responses are shuffled")
    shuffled = {row: case.shuffled("finished", row) for row, case in finished.items() if case.split in lopsided}
    return [shuffled.get(row, case) for row, case in enumerate(cases)]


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
    return max(min(case.size, config.responses_shown or case.size) for case in cases) or 1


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
    are_verdicts = all(case.verdict and case.verdict.is_label for case in cases)
    verdict_format = verdict_format.fitted_to([lowest, highest], are_verdicts)
    scores = " to ".join(f"{verdict_format.score_for(rating):g}" for rating in (lowest, highest))
    ranks.print0(f"the ratings, from {lowest:g} to {highest:g}, are the judge's scores from {scores}")
    return verdict_format


def _refuse_outliers(cases: list[Case]) -> None:
    """One rating such as 99, among ratings from 1 to 5, would squeeze all the others into the lowest score."""
    ratings = sorted(case.rating or 0 for case in cases)
    trimmed = max(1, len(ratings) // 20)
    farthest = max(ratings, key=abs)  # a code for "no rating" may be in many rows
    for bulk in (ratings[trimmed:-trimmed], [rating for rating in ratings if rating != farthest]):
        if len(set(bulk)) < 2 or len(bulk) < max(6, len(ratings) / 2):
            continue
        low, high = bulk[0], bulk[-1]
        for case in cases:
            rating = case.rating or 0
            if max(rating - high, low - rating) > 3 * (high - low) and abs(rating) > 2 * max(high, -low):
                raise UserError(
                    f"{case.where}: its rating is {rating:g}, and most of the others are from {low:g} to {high:g}. "
                    "Correct it or remove the row, since it would stretch the judge's scale"
                )


def _without_taught(validation: list[Case], train: list[Case], config: Config) -> tuple[list[Case], list[Skipped]]:
    """Take out each validation case that has a training case's question, images and two responses, or its only one."""

    def texts(case: Case) -> set[tuple[object, ...]]:
        pairs = map(frozenset, combinations(case.responses, min(2, len(case.responses))))
        return {(case.question, case.history, case.rubric, case.reference, pair) for pair in pairs}

    def with_images(case: Case) -> set[tuple[object, ...]]:
        candidates = texts(case) & shared
        images = tuple(by_digest(case.images)) if candidates else ()
        return {(text, images) for text in candidates}

    if validation and config.sft_steps and config.sft_data:
        sft_cases, _ = read_cases(config.sft_data, "train", config.columns, may_lack_columns=True, is_quiet=True)
        train = train + [case.without_ties() if case.can_move else case for case in sft_cases]
    # Only the cases whose texts are on both sides need their images hashed.
    shared = set().union(*map(texts, validation)) & set().union(*map(texts, train))
    taught = set().union(*map(with_images, train))
    kept = []
    repeats = []
    for case in validation:
        if with_images(case) & taught:
            repeats.append(Skipped(f"{case.where}, for validation", "it is also trained on"))
        else:
            kept.append(case)
    return kept, repeats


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
    elif not case.places:
        raise UnusableRow("it has no `ranking` to train on")
    elif not case.ranking:
        raise LeftOut("all of its responses are tied")
    elif config.reward == "ranking" and case.ranking == TIE:
        raise LeftOut("its two responses are tied, which needs reward = 'pair'")
    elif config.reward == "ranking" and len(set(verdict_format.levels(case.size))) < case.size:
        raise UnusableRow(f"a verdict in this format can't rank its {case.size} responses: set reward = 'pair'")
