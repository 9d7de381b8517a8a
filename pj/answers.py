"""Does a free-form reply give the true answer? Rules, not a model, so that every judge is graded alike."""

import math
import re

NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
NUMBER = re.compile(r"(?<![\w.^/])(-?(?:\d+\.?\d*|\.\d+))(?:/(\d+))?")
OPTION = re.compile(r"^\W*([A-J])[.):]\s+(.+)$", re.MULTILINE)
# A capital on its own, unless it begins a sentence as the article or is the pronoun.
LETTER = re.compile(r"(?<![\w'\\])(?!I [a-z']|I'|(?:^|(?<=[.!?] ))A (?!is\b|or\b|and\b)[a-z])([A-J])(?!\w)")
DENIED = re.compile(r"(?:\bnot|n't|\brather than|\binstead of) (?:an? |the )?[\w.]+", re.IGNORECASE)


def is_right(reply: str, truth: str, question: str = "") -> bool:
    """A marked final answer decides. Without one, the reply's last or first sentence must state the truth."""
    marked = final_answer(reply)
    sentences = re.split(r"(?<=[.!?])\s+|\n+", reply.strip())
    truths = _with_its_option(final_answer(truth) or truth, question)
    candidates = [sentences[-1], sentences[0]] if marked is None else [marked]
    return any(_states(candidate, truth) for candidate in candidates for truth in truths)


def final_answer(text: str) -> str | None:
    """The last \\boxed{}, else the last <answer>, else what follows the last "the answer is" or "Answer:"."""
    if "\\boxed{" in text:
        rest, depth = text.rpartition("\\boxed{")[2], 1
        for end, character in enumerate(rest):
            depth += {"{": 1, "}": -1}.get(character, 0)
            if not depth:
                return rest[:end]
    tagged = re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL)
    announced = re.findall(r"\banswer[*\s]*(?:is\b[*\s]*:?|:)[*\s]*(.+?)(?:\.\s|$)", text, re.IGNORECASE | re.MULTILINE)
    return next(reversed(tagged or announced), None)


def _with_its_option(truth: str, question: str) -> list[str]:
    """In a multiple-choice question, the letter and the text of the true option are both right."""
    options = [pair for pair in OPTION.findall(question) if _plain(truth) in map(_plain, pair)]
    return [truth, *options[0]] if options else [truth]


def _states(text: str, truth: str) -> bool:
    text, wanted = DENIED.sub("", text), _plain(truth)
    is_same = _unspaced(_plain(text)) == _unspaced(wanted)
    if is_same or not wanted:
        return is_same
    if re.fullmatch("[a-j]", wanted):
        return set(LETTER.findall(text.strip())) == {wanted.upper()}
    if quantity := re.fullmatch(rf"{NUMBER.pattern} ?(?:[a-z]{{2,}}(?:\^?[23])?|[mgls%])?", wanted):
        stated = _plain(text).rpartition("=")[2]
        values = [_value(match) for match in NUMBER.finditer(stated)]
        is_hedged = re.search(r"\d (or|to) -?\d|\d ?(\\sqrt|\\pi|\^|[+*])|\\sqrt", stated)
        return not is_hedged and any(math.isclose(value, _value(quantity), rel_tol=1e-6) for value in values)
    return bool(re.search(rf"(?<!\w)(?<!or ){re.escape(wanted)}(?!\w| or )", _plain(text)))


def _unspaced(text: str) -> str:
    """8: 5 is 8:5, but 1 2 is not 12."""
    return re.sub(r" (?=\W)|(?<=\W) ", "", text)


def _value(number: re.Match[str]) -> float:
    return float(number[1]) / (float(number[2] or 1) or math.nan)


def _plain(text: str) -> str:
    """Lower case, with number words as digits, and without LaTeX's dress or the punctuation around it."""
    text = re.sub(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"\1/\2", text.casefold().replace("\u2212", "-"))
    text = re.sub(r"\^\{?\\circ\}?|\\(?:text\w*|math\w+|left|right|[()\[\],;! ])|\\(?=[%$])|[{}$*°~]", "", text)
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    words = (str(NUMBER_WORDS.index(word)) if word in NUMBER_WORDS else word for word in re.split(r"\b", text))
    return " ".join("".join(words).split()).lstrip("(\"'").rstrip(".,;:!)\"'")
