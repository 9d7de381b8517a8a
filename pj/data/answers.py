"""Grade a free-form reply against the true answer. Rule-based, so that every judge is graded alike."""

import re
from collections.abc import Iterable

from pj.data.cells import parse_texts
from pj.data.values import Value, are_equal, values_in, with_digits

MAX_TRUTH_WORDS = 4  # a longer truth is prose, which a right reply need not repeat
OPTION = re.compile(r"^\W*([A-J])[.):]\s+(.+)$", re.MULTILINE)
# An option letter: a lone capital, except the article "A" and the pronoun "I".
LETTER = re.compile(r"(?<![\w'\\])(?!I [a-z']|I'|(?:^|(?<=[.!?] ))A (?!is\b|or\b|and\b)[a-z])([A-J])(?!\w)", re.ASCII)
NEGATED = re.compile(r"(?:\bnot|n't|\brather than|\binstead of) (?:an? |the )?[\w.]+", re.IGNORECASE)
ABSENT = re.compile(r"\b(?:no |non-|without )(?:(?:signs?|evidence) of )?\w+")
# Not the "no" of "no doubt" or "no dog".
YES_OR_NO = re.compile(r"\b(yes|true|false|no(?![ -](?!(?:it|there|they?|th[ai][ts]|s?he|i|because|since)\b)\w))\b")
CONCLUSION = re.compile(r"=|≈|\\approx|\b(?:so|therefore|thus|hence|total (?:of|is)|which (?:is|makes|gives))\b", re.I)
COUNTED = re.compile(r"(?:how many|number of) (.+?)(?: (?:are|is|were|do|does|can|in|on|of|have|that)\b|[?.,]|$)")
DECLINED = re.compile(r"(?i)\W*|\D*\b(?:can ?not|can't|unable to|(?:do not|don't) know|not possible)\b(?!.* but )\D*")
YES = ("yes", "true")
NO = ("no", "false")
PLAIN_KINDS = (r"-?\d+", "[a-j]", "yes|no")
ANNOUNCED = re.compile(
    r"(?<!to )\banswer[*\s]*(?:is\b[*\s]*:?|:)[*\s]*(?:\\\[|\$\$)?\s*"
    r"(.+?)(?:(?<!\b[SDM][tr])\.\s|$|,? (?:because|since|which)\b)",
    re.IGNORECASE | re.MULTILINE,
)


def grade(reply: str, truth: str, question: str = "") -> bool | None:
    """Whether the reply is right, or None if the rules can't tell. Of a list of truths, any will do."""
    truths = parse_texts(truth) or [final_answer(truth) or truth]
    # In a multiple-choice question, the true option's letter decides, and its text if the reply gives no letter.
    options = {letter: normalized(text) for letter, text in OPTION.findall(question)}
    accepted = set(map(normalized, truths))
    letters = [letter for letter in options if letter.lower() in accepted]
    letters = letters or [letter for letter, text in options.items() if text in accepted]
    if letters and any(map(_letters, _statements(NEGATED.sub("", reply)))):
        return _grade_choice(reply, letters[0], options)
    texts = [text for letter, text in OPTION.findall(question) if letter in letters[:1]]
    grades = [_grade(reply, answer, question) for answer in dict.fromkeys([*truths, *texts])]
    return any(grades) if any(result is not None for result in grades) else None


def is_prose(truth: str) -> bool:
    return len(re.findall(r"(?<![\\\w])[^\W\d]{2,}", truth)) > MAX_TRUTH_WORDS


def is_plainly_wrong(reply: str, truth: str) -> bool:
    """Whether the reply's marked answer and the truth are both integers, letters or yes/no, and differ."""
    given = normalized(final_answer(reply) or "")
    expected = normalized(truth)
    return given != expected and any(re.fullmatch(kind, given) and re.fullmatch(kind, expected) for kind in PLAIN_KINDS)


def gives_no_answer(reply: str, truth: str) -> bool:
    """Whether the truth is an integer, a letter or yes/no, and the reply has no marked answer and none of that kind."""
    kind = next((kind for kind in PLAIN_KINDS if re.fullmatch(kind, normalized(truth))), "")
    has_one = LETTER.search(reply) if kind == "[a-j]" else re.search(rf"\b({kind})", normalized(reply))
    return bool(kind) and not has_one and final_answer(reply) is None


def final_answer(text: str) -> str | None:
    """Find the last \\boxed{}, else the last <answer>, else what follows the last "the answer is" or "Answer:"."""
    if "\\boxed{" in text:
        rest = text.rpartition("\\boxed{")[2]
        depth = 1
        for end, character in enumerate(rest):
            depth += {"{": 1, "}": -1}.get(character, 0)
            if not depth:
                return rest[:end]
    tagged = re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL)
    announced = ANNOUNCED.findall(text)
    return next(reversed(tagged or announced), None)


def _grade_choice(reply: str, true_letter: str, options: dict[str, str]) -> bool | None:
    """Grade by the letter, unless the reply's text names an option that would be graded otherwise."""
    after_letter = re.search(r"\b[A-J][.):] +(.+)\Z", reply.strip())
    text = normalized(after_letter[1] if after_letter else _statements(reply)[0])
    by_letter = _grade(reply, true_letter, "")
    by_text = [letter == true_letter for letter, option in options.items() if option == text]
    is_the_truth_itself = not after_letter and text == true_letter.lower()
    return by_letter if is_the_truth_itself or not by_text or by_letter in by_text else None


def _grade(reply: str, truth: str, question: str) -> bool | None:
    statements = _statements(reply)
    expected = normalized(truth)
    if _unspaced(expected) == _unspaced(normalized(statements[0])):
        return True
    if len(set(statements)) == 1 and DECLINED.fullmatch(statements[0]):
        return False
    statements = [text if NEGATED.search(truth) else NEGATED.sub("", text) for text in statements]
    if re.fullmatch("[a-j]", expected):
        return _agreed(letter == expected.upper() for text in statements for letter in _letters(text))
    if expected in YES + NO:
        said = (word for text in statements for word in _yes_or_no(normalized(text), question))
        return _agreed((word in YES) == (expected in YES) for word in said)
    values = values_in(truth)
    if len(values) == 1 and len(values[0].words) < 2 and not re.match("[a-z]{2}", expected):
        stated = (value for text in statements for value in _stated_values(text, values[0], question))
        return _agreed(are_equal(value, values[0]) for value in stated)
    by_statement = [_agreed(_names(clause, expected) for clause in _clauses(text, question)) for text in statements]
    if any(by_statement):
        return True
    is_elsewhere = final_answer(reply) is None and _names(NEGATED.sub("", reply).partition(" than ")[0], expected)
    return None if None in by_statement or is_elsewhere or is_prose(truth) else False


def _agreed(grades: Iterable[bool | None]) -> bool | None:
    distinct = set(grades)
    return distinct.pop() if len(distinct) == 1 else None


def _statements(reply: str) -> list[str]:
    """Find the text that holds the answer: the marked one, or else the last sentence or the first."""
    marked = final_answer(reply)
    if marked is not None:
        return [marked]
    sentences = re.split(r"(?<=[.!?])\s+|\n+", reply.strip())
    first = sentences[0]
    last = sentences[-1]
    if any(re.fullmatch(kind, normalized(first)) for kind in PLAIN_KINDS[1:]):  # a bare answer, before its reasons
        return [first]
    is_a_description = " and " in first  # which may name the truth among other things
    return [last] if is_a_description or CONCLUSION.search(last) else [last, first]


def _clauses(text: str, question: str) -> list[str]:
    """Pick the clauses that share most words with the question. What follows "than" is only a comparison."""
    clauses = re.split(r"(?i),? (?:but|while|whereas) |;|, and | and (?=the |an? )", text.partition(" than ")[0])
    fits = [len(_stems(question) & _stems(clause) - {"the", "are"}) for clause in clauses]
    return [clause for clause, fit in zip(clauses, fits, strict=True) if fit == max(fits)]


def _stems(text: str) -> set[str]:
    return {word.rstrip("s") for word in re.findall(r"\w{3,}", text.lower())}


def _letters(text: str) -> set[str]:
    return set(LETTER.findall(text.strip()) or re.findall(r"\(([A-J])\)", text.upper()))


def _yes_or_no(text: str, question: str) -> set[str]:
    """Find each yes or no. To "Is there a dog?", "there is no dog" says no."""
    is_denial = _stems(" ".join(re.findall(r"\bno (\w+)", text))) & _stems(question)
    return set(YES_OR_NO.findall(text)) or ({"no"} if is_denial else set())


def _stated_values(text: str, truth: Value, question: str) -> list[Value]:
    """List the values that may be the text's answer: one, if anything singles it out."""
    text = re.sub(r"(?i)\b(?:none|(?:(?<=are )|(?<=is ))no(?! way| doubt))\b", "0", text)
    text = re.sub(r"(?<=\d) \(\d+(?: ?[-+*/x] ?\d+)+\)", "", text)  # the working, as in "7 (3 + 4)"
    parts = [text] if "=" in truth.latex else CONCLUSION.split(text)
    values = next(filter(None, map(values_in, reversed(parts))), [])
    if any(value.words in (["or"], ["to"]) for value in values[:-1]):  # a hedge, which is no number
        return [Value(",".join(value.latex for value in values), [])]
    counted = _stems(" ".join(COUNTED.findall(question.lower())))
    fits = [len(counted & _stems(" ".join(value.words[:3]))) for value in values]
    values = [value for value, fit in zip(values, fits, strict=True) if fit == max(fits)]
    repeated = {value.latex for value in values_in(question)}
    return [value for value in values if value.latex not in repeated] or values


def _names(text: str, expected: str) -> bool:
    """Whether the text names `expected` or its plural, neither as absent nor as one of several guesses."""
    plain = normalized(text) if ABSENT.search(expected) else ABSENT.sub("", normalized(text))
    stem = re.escape(re.sub(r"^(?:an?|the) |(?<=\w\w[^s])s$", "", expected))
    return bool(expected and re.search(rf"(?<!\w)(?<!or ){stem}(?:e?s)?(?!\w| or )", plain))


def _unspaced(text: str) -> str:
    """Remove spaces beside symbols: 8: 5 is 8:5, but 1 2 is not 12."""
    return re.sub(r" (?=\W)|(?<=\W) ", "", text)


def normalized(text: str) -> str:
    """Lower the case, write number words as digits, and remove LaTeX markup and surrounding punctuation."""
    text = re.sub(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"\1/\2", text.casefold().replace("\u2212", "-"))
    text = re.sub(r"\^\{?\\circ\}?|\\(?:text\w*|math\w+|left|right|[()\[\],;! ])|\\(?=[%$])|[{}$*°~]", "", text)
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    return " ".join(with_digits(text).split()).lstrip("(\"'").rstrip(".,;:!)\"'")
