"""Grade a free-form reply against the true answer. Rule-based, so that every judge is graded alike."""

import re

from pj.data.text_rows import as_list_cell
from pj.data.values import Value, are_equal, values_in, with_digits

MAX_TRUTH_WORDS = 4  # a longer truth is prose, which a right reply need not repeat
OPTION = re.compile(r"^\W*([A-J])[.):]\s+(.+)$", re.MULTILINE)
# An option letter: a lone capital, except the article "A" and the pronoun "I".
LETTER = re.compile(r"(?<![\w'\\])(?!I [a-z']|I'|(?:^|(?<=[.!?] ))A (?!is\b|or\b|and\b)[a-z])([A-J])(?!\w)")
NEGATED = re.compile(r"(?:\bnot|n't|\brather than|\binstead of) (?:an? |the )?[\w.]+", re.IGNORECASE)
ABSENT = re.compile(r"\b(?:no |non-|without )(?:(?:signs?|evidence) of )?\w+")
# Not the "no" of "no doubt" or "no dog".
YES_OR_NO = re.compile(r"\b(yes|no(?![ -](?!(?:it|there|they?|th[ai][ts]|s?he|i|because|since)\b)\w))\b")
CONCLUSION = re.compile(r"=|≈|\\approx|\b(?:so|therefore|thus|hence|total (?:of|is)|which (?:is|makes|gives))\b", re.I)
COUNTED = re.compile(r"(?:how many|number of) (.+?)(?: (?:are|is|were|do|does|can|in|on|of|have|that)\b|[?.,]|$)")
DECLINED = re.compile(r"\b(?:can ?not|can't|unable to|(?:do not|don't) know|impossible to|not possible)\b|^\W*$", re.I)
PLAIN_KINDS = (r"-?\d+", "[a-j]", "yes|no")
ANNOUNCED = re.compile(
    r"(?<!to )\banswer[*\s]*(?:is\b[*\s]*:?|:)[*\s]*(?:\\\[|\$\$)?\s*"
    r"(.+?)(?:(?<!\b[SDM][tr])\.\s|$|,? (?:because|since|which)\b)",
    re.IGNORECASE | re.MULTILINE,
)


def grade(reply: str, truth: str, question: str = "") -> bool | None:
    """Whether the reply is right, or None if the rules can't tell. Of a list of truths, any will do."""
    return _any([_grade(reply, own, question) for own in _accepted_answers(truth, question)])


def is_right(reply: str, truth: str, question: str = "") -> bool:
    return grade(reply, truth, question) is True


def is_prose(truth: str) -> bool:
    return len(re.findall(r"(?<![\\\w])[^\W\d]{2,}", truth)) > MAX_TRUTH_WORDS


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
    listed = as_list_cell(truth)
    truths = listed if listed and all(isinstance(own, str) for own in listed) else [final_answer(truth) or truth]
    options = [pair for pair in OPTION.findall(question) if {*map(normalized, truths)} & {*map(normalized, pair)}]
    return list(dict.fromkeys([*truths, *(options[0] if options else ())]))


def _any(grades: list[bool | None]) -> bool | None:
    """A reply may give no answer of one truth's kind, such as a letter, and yet be plainly wrong by another's."""
    return any(grades) if any(own is not None for own in grades) else None


def _grade(reply: str, truth: str, question: str) -> bool | None:
    """A marked final answer decides. Without one it is the last sentence, or the first if the last gives no answer."""
    sentences = re.split(r"(?<=[.!?])\s+|\n+", reply.strip())
    is_a_description = " and " in sentences[0]  # which may name the truth among other things
    statements = [sentences[-1]] if is_a_description else [sentences[-1], sentences[0]]
    if any(re.fullmatch(kind, normalized(sentences[0])) for kind in PLAIN_KINDS[1:]):  # and then its reasons
        statements = sentences[:1]
    statements = statements if (marked := final_answer(reply)) is None else [marked]
    expected = normalized(truth)
    if _unspaced(expected) in (_unspaced(normalized(statement)) for statement in statements[:1]):
        return True
    if DECLINED.search(statements[0]) and (marked is not None or len(sentences) == 1) and not values_in(statements[0]):
        return False
    statements = [text if NEGATED.search(truth) else NEGATED.sub("", text) for text in statements]
    if re.fullmatch("[a-j]", expected):
        letters = next(filter(None, map(_letters, statements)), None)
        return (
            None if not letters or (len(letters) > 1 and expected.upper() in letters) else expected.upper() in letters
        )
    if expected in ("yes", "no"):
        said = next(filter(None, (_yes_or_no(normalized(text), question) for text in statements)), set())
        return expected in said if len(said) == 1 else None
    if len(values := values_in(truth)) == 1 and len(values[0].words) < 2 and not re.match(r"[a-z]{2,} ", expected):
        stated = next(filter(None, (_stated_values(text, values[0], question) for text in statements)), [])
        grades = {are_equal(value, values[0]) for value in stated}
        return grades.pop() if len(grades) == 1 else None
    if any(_names(text, expected) for text in statements):
        return True
    is_elsewhere = marked is None and _names(NEGATED.sub("", reply), expected)
    return None if is_elsewhere or is_prose(truth) else False


def _letters(text: str) -> set[str]:
    return set(LETTER.findall(text.strip()) or re.findall(r"\(([A-J])\)", text.upper()))


def _yes_or_no(text: str, question: str) -> set[str]:
    """To "Is there a dog?", "there is no dog" says no."""
    denied = {word.rstrip("s") for word in re.findall(r"\bno (\w+)", text)}
    is_denial = denied & {word.rstrip("s") for word in re.findall(r"\w{3,}", question.lower())}
    return set(YES_OR_NO.findall(text)) or ({"no"} if is_denial else set())


def _stated_values(text: str, truth: Value, question: str) -> list[Value]:
    """The values that may be the text's answer: one, if anything singles it out."""
    parts = [text] if "=" in truth.latex else CONCLUSION.split(text)
    values = next(filter(None, map(values_in, reversed(parts))), [])
    values = values or values_in(re.sub(r"(?i)\b(?:none|(?<=are )no|(?<=is )no(?! way| doubt))\b", "0", text))
    if any(value.words in (["or"], ["to"]) for value in values[:-1]):  # a hedge, which is no number
        return [Value(",".join(value.latex for value in values), [])]
    counted = {word.rstrip("s") for phrase in COUNTED.findall(question.lower()) for word in phrase.split()}
    fits = [len(counted & {word.rstrip("s") for word in value.words[:3]}) for value in values]
    values = [value for value, fit in zip(values, fits, strict=True) if fit == max(fits)]
    repeated = {value.latex for value in values_in(question)}
    return [value for value in values if value.latex not in repeated] or values


def _names(text: str, expected: str) -> bool:
    """In the singular or the plural, and neither as absent nor as one of several guesses."""
    plain = normalized(text) if ABSENT.search(expected) else ABSENT.sub("", normalized(text))
    stem = re.escape(re.sub(r"^(?:an?|the) |(?<=\w\w[^s])s$", "", expected))
    return bool(expected and re.search(rf"(?<!\w)(?<!or ){stem}(?:e?s)?(?!\w| or )", plain))


def _unspaced(text: str) -> str:
    """8: 5 is 8:5, but 1 2 is not 12."""
    return re.sub(r" (?=\W)|(?<=\W) ", "", text)


def normalized(text: str) -> str:
    """Lower case, with number words as digits, and without LaTeX markup or surrounding punctuation."""
    text = re.sub(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"\1/\2", text.casefold().replace("\u2212", "-"))
    text = re.sub(r"\^\{?\\circ\}?|\\(?:text\w*|math\w+|left|right|[()\[\],;! ])|\\(?=[%$])|[{}$*°~]", "", text)
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    return " ".join(with_digits(text).split()).lstrip("(\"'").rstrip(".,;:!)\"'")
