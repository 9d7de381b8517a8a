"""Does a free-form reply give the true answer? Rules, not a model, so that every judge is graded alike."""

import math
import re

NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
NUMBER = re.compile(r"(?<![\w.^/])(-?(?:\d+\.?\d*|\.\d+))(?:/(\d+))?")
OPTION = re.compile(r"^\W*([A-J])[.):]\s+(.+)$", re.MULTILINE)
# A capital on its own, unless it begins a sentence as the article or is the pronoun.
LETTER = re.compile(r"(?<![\w'\\])(?!I [a-z']|I'|(?:^|(?<=[.!?] ))A (?!is\b|or\b|and\b)[a-z])([A-J])(?!\w)")
DENIED = re.compile(r"(?:\bnot|n't|\brather than|\binstead of) (?:an? |the )?[\w.]+", re.IGNORECASE)
ABSENT = re.compile(r"\b(?:no |non-|without )(?:(?:signs?|evidence) of )?\w+")
UNIT = re.compile(r"\d ?(mm|cm|km|m|mg|kg|g|ml|l|thousand|million|billion)\b")
PLAIN_KINDS = (r"-?\d+", "[a-j]", "yes|no")
ANNOUNCED = re.compile(
    r"(?<!to )\banswer[*\s]*(?:is\b[*\s]*:?|:)[*\s]*(?:\\\[|\$\$)?\s*"
    r"(.+?)(?:(?<!\b[SDM][tr])\.\s|$|,? (?:because|since|which)\b)",
    re.IGNORECASE | re.MULTILINE,
)


def is_right(reply: str, truth: str, question: str = "") -> bool:
    """A marked final answer decides. Without one it is the last sentence, or the first if the last gives no answer."""
    truths = _with_its_option(final_answer(truth) or truth, question)
    if (marked := final_answer(reply)) is not None:
        return any(_states(marked, truth, question) for truth in truths)
    sentences = re.split(r"(?<=[.!?])\s+|\n+", reply.strip())
    is_a_description = " and " in sentences[0]  # which may name the truth among other things
    for sentence in [sentences[-1]] if is_a_description else [sentences[-1], sentences[0]]:
        findings = [_states(sentence, truth, question) for truth in truths]
        if any(finding is not None for finding in findings):
            return any(findings)
    return False


def is_plainly_wrong(reply: str, truth: str) -> bool:
    """Its marked answer and the truth are whole numbers, letters, or yes and no, and they differ."""
    own, wanted = normalized(final_answer(reply) or ""), normalized(truth)
    return own != wanted and any(re.fullmatch(kind, own) and re.fullmatch(kind, wanted) for kind in PLAIN_KINDS)


def gives_no_answer(reply: str, truth: str) -> bool:
    """It marks none, and holds nothing like the truth, where that is a whole number, a letter, or yes or no."""
    kind = next((kind for kind in PLAIN_KINDS if re.fullmatch(kind, normalized(truth))), "")
    holds_one = LETTER.search(reply) if kind == "[a-j]" else re.search(rf"\b({kind})", normalized(reply))
    return bool(kind) and not holds_one and final_answer(reply) is None


def final_answer(text: str) -> str | None:
    """The last \\boxed{}, else the last <answer>, else what follows the last "the answer is" or "Answer:"."""
    if "\\boxed{" in text:
        rest, depth = text.rpartition("\\boxed{")[2], 1
        for end, character in enumerate(rest):
            depth += {"{": 1, "}": -1}.get(character, 0)
            if not depth:
                return rest[:end]
    tagged = re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL)
    announced = ANNOUNCED.findall(text)
    return next(reversed(tagged or announced), None)


def _with_its_option(truth: str, question: str) -> list[str]:
    """In a multiple-choice question, the letter and the text of the true option are both right."""
    options = [pair for pair in OPTION.findall(question) if normalized(truth) in map(normalized, pair)]
    return [truth, *options[0]] if options else [truth]


def _states(text: str, truth: str, question: str) -> bool | None:
    """None if the text holds no answer of the truth's kind: no letter, no number, no yes or no."""
    text, wanted = text if DENIED.search(truth) else DENIED.sub("", text), normalized(truth)
    plain = normalized(text)
    if _unspaced(plain) == _unspaced(wanted) or not wanted:
        return _unspaced(plain) == _unspaced(wanted)
    if re.fullmatch("[a-j]", wanted):
        letters = set(LETTER.findall(text.strip()))
        return letters == {wanted.upper()} if letters else None
    if wanted in ("yes", "no"):
        said = re.search(r"\b(yes|no)\b", plain)
        return said[0] == wanted if said else None
    if quantity := re.fullmatch(rf"{NUMBER.pattern} ?(?:[a-z]{{2,}}(?:\^?[23])?|[mgls%])?", wanted):
        stated = plain.rpartition("=")[2]
        if (units := UNIT.findall(stated)) and UNIT.findall(wanted) not in ([], units[-1:]):
            return False
        values, given = ([_value(match) for match in NUMBER.finditer(own)] for own in (stated, normalized(question)))
        values = [value for value in values if value not in given] or values  # it may repeat the question's numbers
        is_hedged = re.search(r"\d (or|to) -?\d|\d ?(\\sqrt|\\pi|\^|[+*])|\\sqrt", stated)
        return not is_hedged and math.isclose(values[-1], _value(quantity), rel_tol=1e-6) if values else None
    plain = plain if ABSENT.search(wanted) else ABSENT.sub("", plain)
    return bool(re.search(rf"(?<!\w)(?<!or ){re.escape(wanted)}(?!\w| or )", plain)) or None


def _unspaced(text: str) -> str:
    """8: 5 is 8:5, but 1 2 is not 12."""
    return re.sub(r" (?=\W)|(?<=\W) ", "", text)


def _value(number: re.Match[str]) -> float:
    return float(number[1]) / (float(number[2] or 1) or math.nan)


def normalized(text: str) -> str:
    """Lower case, with number words as digits, and without LaTeX's dress or the punctuation around it."""
    text = re.sub(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"\1/\2", text.casefold().replace("\u2212", "-"))
    text = re.sub(r"\^\{?\\circ\}?|\\(?:text\w*|math\w+|left|right|[()\[\],;! ])|\\(?=[%$])|[{}$*°~]", "", text)
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    text = re.sub(r"\b(the|this|that|each|which|any)( \w+)? one\b", r"\1\2 it", text)  # not the number
    words = (str(NUMBER_WORDS.index(word)) if word in NUMBER_WORDS else word for word in re.split(r"\b", text))
    return " ".join("".join(words).split()).lstrip("(\"'").rstrip(".,;:!)\"'")
