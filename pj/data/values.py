"""Numbers and expressions in prose: find them, and tell whether two are equal."""

import math
import re
from contextlib import suppress
from typing import NamedTuple

ONES = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen"
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
WORTH = {word: n for n, word in enumerate(f"{ONES} eighteen nineteen".split())}
WORTH |= {word: 20 + 10 * n for n, word in enumerate(TENS.split())}
UNDER_100 = rf"(?:(?:{TENS.replace(' ', '|')})[- ](?:{'|'.join(ONES.split()[1:10])})|{'|'.join(WORTH)})\b"
UNDER_1000 = rf"(?:(?:{UNDER_100}|a) hundred\b(?:(?: and)? {UNDER_100})?|{UNDER_100})"
SPELLED = re.compile(rf"\b(?:(?:{UNDER_1000}|a) thousand\b(?:(?: and)? {UNDER_1000})?|{UNDER_1000})")
PARTS = {"half": 2, "halves": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5}
SCALES = {"thousand": 1e3, "million": 1e6, "billion": 1e9}
UNITS = {"mm", "cm", "km", "m", "mg", "kg", "g", "ml", "l", "second", "minute", "hour", "day", "year", "am", "pm"}
WORD = re.compile(r"(?<![\\a-z])([a-z]{2,}|a(?= [a-z]{2})|(?<=\d )[mgls]\b|(?<=\d)[mgls]\b)(?: *\^\{?[23]\}?|[²³])?")
REWRITES = [  # to the LaTeX that math-verify reads, without what only decorates it
    (r"\\(?:text|math|operatorname)\w*\{([^{}]*)\}", r" \1 "),
    (r"\^\{?\\circ\}?|\\(?:left|right|displaystyle|[()\[\],;! ])|\\(?=[%$])|\*\*|[$°~]", ""),
    (r"(?<=\d)(?:,|\{,\})(?=\d{3}\b)", ""),
    (r"(?:√|(?<!\\)sqrt)(?:\(([^()]*)\)|([\d.]*\d))", r"\\sqrt{\1\2}"),
    (r"π|(?<![\\a-z])pi\b", r"\\pi "),
    (r"(?<=\d) percent\b", "%"),
    ("\u2212|(?<![\\d] )\\b(?:negative|minus) ", "-"),
    (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
]


class Value(NamedTuple):
    latex: str
    words: list[str]  # those that follow it, up to the next value: its unit, or what it counts

    @property
    def unit(self) -> str:
        """The next word, in the singular."""
        return self.words[0].removesuffix("s") if self.words else ""


def with_digits(text: str) -> str:
    """In lower-case text, turn "twenty-one" into 21, and "two thirds" into 2/3."""
    text = re.sub(r"\b(the|this|that|each|which|any|no)( \w+)? one\b", r"\1\2 it", text)  # "the red one" is no 1
    text = re.sub(r"\bone(?= of )", "some", text)
    text = SPELLED.sub(lambda match: str(_spelled_out(match[0])), text)
    return re.sub(rf"\b(\d+)[- ]({'|'.join(PARTS)})s?\b", lambda match: f"{match[1]}/{PARTS[match[2]]}", text)


def _spelled_out(words: str) -> int:
    total = 0
    for word in re.split("[- ]", words):
        if word == "hundred":
            total += (total % 1000 or 1) * 100 - total % 1000
        elif word == "thousand":
            total = (total or 1) * 1000
        else:
            total += WORTH.get(word, 0)
    return total


def values_in(text: str) -> list[Value]:
    """Find the values. All that stands between two words is one, so a ratio, a point or a sum stays whole."""
    text = with_digits(text.casefold())
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    values: list[Value] = []
    for i, piece in enumerate(WORD.split(text)):  # other pieces and words alternate
        if i % 2 and values:
            values[-1].words.append(piece)
        elif re.search(r"\d|\\pi", piece):
            values.append(Value(_trimmed(piece), []))
    return values


def _trimmed(piece: str) -> str:
    """Strip the sentence's punctuation, and brackets that open or close elsewhere."""
    piece = re.sub(r"""^(?:[\s,;:*"')\]]|\.(?!\d)|- )+|[\s.,;:!?*"'(\[-]+$""", "", piece)
    opened, closed = (sum(map(piece.count, brackets)) for brackets in ("([", ")]"))
    return piece.lstrip("(") if opened > closed else piece.rstrip(")") if closed > opened else piece


def are_equal(given: Value, truth: Value) -> bool | None:
    """Compare two values. None if either can't be read, or if only their words differ, as in "5 May" and "5 June"."""
    if given.unit != truth.unit and {given.unit, truth.unit} <= UNITS:
        return False
    if given.unit != truth.unit and {given.unit, truth.unit} & SCALES.keys():
        with suppress(ValueError):
            if math.isclose(*(float(value.latex) * SCALES.get(value.unit, 1) for value in (given, truth))):
                return True
    is_same = _are_same(given.latex, truth.latex)
    is_other_thing = given.unit and truth.unit and truth.unit not in (word.removesuffix("s") for word in given.words)
    return None if is_same and is_other_thing else is_same


def _are_same(given: str, truth: str) -> bool | None:
    one, other = (re.sub(r" (?=\D)|(?<=\D) ", "", latex) for latex in (given, truth))
    if one.rstrip("%") == other.rstrip("%") or (":" in one and ":" in other):  # 2:30 may be a time, and not 1:15
        return one.rstrip("%") == other.rstrip("%")
    with suppress(ValueError):
        return math.isclose(float(one), float(other), rel_tol=1e-6)
    # Imported late, since its sympy takes a second to load, and most answers are plain.
    from math_verify import LatexExtractionConfig, parse, verify

    parsed = [parse(f"${latex}$", [LatexExtractionConfig()], "no_fallback") for latex in (truth, given)]
    return verify(*parsed) if all(parsed) else None
