"""The steps that need a model. Each asks about a whole batch of drafts, and gets JSON back."""

import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pj.answers import final_answer
from pj.errors import UserError
from pj.inference.calls import Call, Reply
from pj.judge import Judge
from pj.ppjd import checks
from pj.ppjd.draft import Draft, Drop, alive
from pj.ppjd.json_replies import read_object, schema_of
from pj.ppjd.steps import CONFIRM, FEWEST_FACTS, INSPECT, MOST_FACTS, PARAPHRASE, REWRITE, Step
from pj.ppjd.store import Seen
from pj.sampling import judging_at
from pj.seeds import seed_for

MOST_FAILURES = 32  # in a row, after which the server is taken to be out of order
FAILED = "the call to the generator failed"


@dataclass
class Generator:
    model: Judge  # any model that can judge can be asked other things too
    paraphrasers: Sequence[Judge]
    temperature: float
    seed: int
    usage: Counter[str] = field(default_factory=Counter)  # of all the replies used, saved ones too
    counted: Seen = field(default_factory=Seen)  # rows that ask alike share one call
    failures: int = 0  # since a batch last had a reply

    def inspect(self, drafts: list[Draft]) -> None:
        asked = [(d, {"response": d.responses[0], "true_answer": d.answer}) for d in alive(drafts)]
        for draft, found in self._ask(self.model, INSPECT, asked):
            draft.facts = list(dict.fromkeys(filter(None, found["facts"])))[:MOST_FACTS]
            if not (found["response_is_right"] or draft.is_human_scored):
                draft.dropped = Drop(checks.NOT_CORRECT)
            elif len(draft.facts) < FEWEST_FACTS:
                draft.dropped = Drop(f"the generator saw fewer than {FEWEST_FACTS} facts", "; ".join(draft.facts))

    def rewrite(self, drafts: list[Draft]) -> None:
        asked = [(d, {"response": d.responses[0], "true_answer": d.answer, "facts": d.facts}) for d in alive(drafts)]
        for draft, found in self._ask(self.model, REWRITE, asked):
            draft.responses += [found["misread"], found["misreasoned"]]
            draft.changed_facts, draft.generator = list(filter(None, found["changed_facts"])), self.model.name
            if not draft.changed_facts:
                draft.dropped = Drop("the generator names no fact that it changed")

    def confirm(self, drafts: list[Draft]) -> None:
        """For what the rules can't tell: that 96 is 3 * 2^5, or whether two descriptions conflict."""
        asked = [(d, dict(zip(["correct", "first", "second"], d.responses, strict=True))) for d in alive(drafts)]
        for draft, found in self._ask(self.model, CONFIRM, asked):
            if not all(found.values()):
                draft.dropped = Drop("the generator finds that a rewrite reaches the true answer")

    def paraphrase(self, drafts: list[Draft]) -> None:
        """Each response is left or reworded at random, r_c too, so that no style marks a place in the ranking."""
        for place in range(3):
            choices = [(draft, self._choose_paraphraser(draft, place)) for draft in alive(drafts)]
            for model in self.paraphrasers:
                asked = [(draft, {"text": draft.responses[place]}) for draft, chosen in choices if chosen is model]
                for draft, found in self._ask(model, PARAPHRASE, asked):
                    try:
                        draft.responses = _with_paraphrase(draft, place, found["paraphrase"])
                        draft.paraphrased_by[place] = model.name
                    except Drop:
                        self.usage["paraphrases_refused"] += 1

    def _choose_paraphraser(self, draft: Draft, place: int) -> Judge | None:
        rng = random.Random(seed_for(self.seed, draft.subject, draft.question, place))
        return rng.choice([None, *self.paraphrasers])

    def _ask(
        self, model: Judge, step: Step, asked: list[tuple[Draft, dict[str, Any]]]
    ) -> Iterator[tuple[Draft, dict[str, Any]]]:
        """Drops the drafts whose reply is unusable, and yields the others with theirs."""
        if not asked:
            return
        sampling = judging_at(self.temperature if step.is_sampled else 0, model.max_tokens)
        calls = [self._call(step, draft, data) for draft, data in asked]
        replies = list(model.ask(calls, replace(sampling, schema=schema_of(step.fields)), step.name))
        self.failures = self.failures + len(replies) if all(reply.failed for reply in replies) else 0
        if self.failures >= MOST_FAILURES:
            raise UserError(f"{model.name}: {self.failures} calls in a row failed: {replies[0].error}")
        for (draft, _), reply in zip(asked, replies, strict=True):
            if self.counted.is_new(reply.key, reply.failed):
                self.usage.update(calls=1, prompt_tokens=reply.tokens[0], completion_tokens=reply.tokens[1])
            try:
                found = read_object(_conclusion(reply), step.fields, f"{draft.question}\n{draft.responses[0]}")
            except Drop as drop:
                if step is PARAPHRASE and not reply.failed:  # the triplet is good without it
                    self.usage["paraphrases_refused"] += 1
                else:
                    draft.dropped = Drop(drop.reason, f"{step.name}: {drop.detail}")
            else:
                yield draft, found

    def _call(self, step: Step, draft: Draft, data: dict[str, Any]) -> Call:
        images = draft.images if step.sees_images else ()
        # A paraphraser that saw the question might put the response right.
        text = json.dumps(data if step is PARAPHRASE else {"question": draft.question, **data}, ensure_ascii=False)
        messages: list[dict[str, Any]] = [
            {"role": "system", "content": [{"type": "text", "text": step.instructions}]},
            {"role": "user", "content": [*({"type": "image"} for _ in images), {"type": "text", "text": text}]},
        ]
        return Call(messages, images, seed_for(self.seed, draft.subject, text), open_thinking=False, where=draft.where)


def _conclusion(reply: Reply) -> str:
    if reply.error:
        raise Drop(FAILED if reply.failed else "the generator can't take the row", reply.error)
    if reply.conclusion is None:
        raise Drop("the generator's reply was cut off", "raise --max_response_tokens")
    return reply.conclusion


def _with_paraphrase(draft: Draft, place: int, text: str) -> list[str]:
    """The three responses, if the new one still ends as the old one did."""
    old, new = draft.responses[place], checks.cleaned(text, draft)
    responses = [*draft.responses[:place], new, *draft.responses[place + 1 :]]
    checks.require_distinct(responses)
    marked = final_answer(old)
    keeps_its_mark = not marked or (final_answer(new) and checks.ends_in(new, marked, draft.question))
    if not keeps_its_mark or checks.reaches_the_truth(new, draft) != checks.reaches_the_truth(old, draft):
        raise Drop("the paraphrase changes the answer")
    return responses
