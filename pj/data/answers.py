"""Grade a free-form reply against the true answer. Rule-based, so that every judge is graded alike."""

import math
import re

NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
NUMBER = re.compile(r"(?<![\w.^/])(-?(?:\d+\.?\d*|\.\d+))(?:/(\d+))?")
OPTION = re.compile(r"^\W*([A-J])[.):]\s+(.+)$", re.MULTILINE)
# An option letter: a lone capital, except the article "A" and the pronoun "I".
LETTER = re.compile(r"(?<![\w'\\])(?!I [a-z']|I'|(?:^|(?<=[.!?] ))A (?!is\b|or\b|and\b)[a-z])([A-J])(?!\w)")
NEGATED = re.compile(r"(?:\bnot|n't|\brather than|\binstead of) (?:an? |the )?[\w.]+", re.IGNORECASE)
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
    truths = _accepted_answers(final_answer(truth) or truth, question)
    if (marked := final_answer(reply)) is not None:
        return any(_matches(marked, truth, question) for truth in truths)
    sentences = re.split(r"(?<=[.!?])\s+|\n+", reply.strip())
    is_a_description = " and " in sentences[0]  # which may name the truth among other things
    for sentence in [sentences[-1]] if is_a_description else [sentences[-1], sentences[0]]:
        matches = [_matches(sentence, truth, question) for truth in truths]
        if any(match is not None for match in matches):
            return any(matches)
    return False


def is_plainly_wrong(reply: str, truth: str) -> bool:
    """The reply's marked answer and the truth are both integers, letters or yes/no, and they differ."""
    given, expected = normalized(final_answer(reply) or ""), normalized(truth)
    return given != expected and any(re.fullmatch(kind, given) and re.fullmatch(kind, expected) for kind in PLAIN_KINDS)


def gives_no_answer(reply: str, truth: str) -> bool:
    """The truth is an integer, a letter or yes/no, and the reply has neither a marked answer nor one of that kind."""
    kind = next((kind for kind in PLAIN_KINDS if re.fullmatch(kind, normalized(truth))), "")
    has_one = LETTER.search(reply) if kind == "[a-j]" else re.search(rf"\b({kind})", normalized(reply))
    return bool(kind) and not has_one and final_answer(reply) is None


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


def _accepted_answers(truth: str, question: str) -> list[str]:
    """In a multiple-choice question, the letter and the text of the true option are both right."""
    options = [pair for pair in OPTION.findall(question) if normalized(truth) in map(normalized, pair)]
    return [truth, *options[0]] if options else [truth]


def _matches(text: str, truth: str, question: str) -> bool | None:
    """Whether the text states the truth. None if it has no answer of the truth's kind (letter, number or yes/no)."""
    text, expected = text if NEGATED.search(truth) else NEGATED.sub("", text), normalized(truth)
    plain = normalized(text)
    if _unspaced(plain) == _unspaced(expected) or not expected:
        return _unspaced(plain) == _unspaced(expected)
    if re.fullmatch("[a-j]", expected):
        letters = set(LETTER.findall(text.strip()))
        return letters == {expected.upper()} if letters else None
    if expected in ("yes", "no"):
        said = re.search(r"\b(yes|no)\b", plain)
        return said[0] == expected if said else None
    if quantity := re.fullmatch(rf"{NUMBER.pattern} ?(?:[a-z]{{2,}}(?:\^?[23])?|[mgls%])?", expected):
        stated = plain.rpartition("=")[2]
        if (units := UNIT.findall(stated)) and UNIT.findall(expected) not in ([], units[-1:]):
            return False
        values, given = ([_value(match) for match in NUMBER.finditer(part)] for part in (stated, normalized(question)))
        values = [value for value in values if value not in given] or values  # it may repeat the question's numbers
        is_hedged = re.search(r"\d (or|to) -?\d|\d ?(\\sqrt|\\pi|\^|[+*])|\\sqrt", stated)
        return not is_hedged and math.isclose(values[-1], _value(quantity), rel_tol=1e-6) if values else None
    plain = plain if ABSENT.search(expected) else ABSENT.sub("", plain)
    return bool(re.search(rf"(?<!\w)(?<!or ){re.escape(expected)}(?!\w| or )", plain)) or None


def _unspaced(text: str) -> str:
    """8: 5 is 8:5, but 1 2 is not 12."""
    return re.sub(r" (?=\W)|(?<=\W) ", "", text)


def _value(number: re.Match[str]) -> float:
    return float(number[1]) / (float(number[2] or 1) or math.nan)


def normalized(text: str) -> str:
    """Lower case, with number words as digits, and without LaTeX markup or surrounding punctuation."""
    text = re.sub(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"\1/\2", text.casefold().replace("\u2212", "-"))
    text = re.sub(r"\^\{?\\circ\}?|\\(?:text\w*|math\w+|left|right|[()\[\],;! ])|\\(?=[%$])|[{}$*°~]", "", text)
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    text = re.sub(r"\b(the|this|that|each|which|any)( \w+)? one\b", r"\1\2 it", text)  # not the number
    words = (str(NUMBER_WORDS.index(word)) if word in NUMBER_WORDS else word for word in re.split(r"\b", text))
    return " ".join("".join(words).split()).lstrip("(\"'").rstrip(".,;:!)\"'")
