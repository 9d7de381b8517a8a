"""JSON as models write it: fenced, wrapped in prose, and with LaTeX whose backslashes aren't escaped."""

import json
import re
from typing import Any

from pj.files import is_unicode
from pj.ppjd.draft import Drop

Fields = dict[str, type]  # each is bool, str, or list for a list of texts

SCHEMAS = {bool: {"type": "boolean"}, str: {"type": "string"}, list: {"type": "array", "items": {"type": "string"}}}
ESCAPE = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')
LETTER_OF = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
# A line break or a tab before these endings was a command. \ne and \nu are left out: a line may begin with e or u.
COMMANDS = re.compile(
    r"n(eq|abla|ot|otin|leq|geq|mid|parallel|ewline)|r(ight\w*|ho|angle|ceil|floor|m)"
    r"|t(ext\w*|imes|heta|an|anh|au|o|op|ilde|frac|riangle\w*|herefore)"
)


def schema_of(fields: Fields) -> str:
    properties = {name: SCHEMAS[kind] for name, kind in fields.items()}
    return json.dumps(
        {"type": "object", "properties": properties, "required": [*fields], "additionalProperties": False}
    )


def read_object(text: str, fields: Fields, original: str) -> dict[str, Any]:
    """The last object in the text that has these fields. `original` is the text whose LaTeX it may repeat."""
    text, found = ESCAPE.sub(lambda match: match[1] or r"\\", text), None
    for opening in re.finditer(r'\{\s*"', text):
        try:
            candidate, _ = json.JSONDecoder(strict=False).raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            continue
        found = candidate if candidate.keys() >= fields.keys() else found
    if found is None:
        raise Drop("the generator's reply is not the JSON that was asked for", text[:200])
    return {name: _value(found[name], kind, name, original) for name, kind in fields.items()}


def with_latex_restored(text: str, original: str) -> str:
    r"""JSON reads an unescaped \boxed as a backspace and "oxed", and \frac, \neq, \right and \times likewise."""

    def restore(match: re.Match[str]) -> str:
        command = LETTER_OF[match[1]] + match[2]
        is_known = COMMANDS.fullmatch(command) or re.search(rf"\\{command}(?![a-zA-Z])", original)
        is_the_originals = re.search(rf"{match[0]}(?![a-zA-Z])", original)  # a true line break or tab
        return f"\\{command}" if match[1] in "\b\f" or (is_known and not is_the_originals) else match[0]

    return re.sub("([\b\f\n\r\t])([a-zA-Z]+)", restore, text)


def _value(value: Any, kind: type, name: str, original: str) -> Any:
    if kind is bool and str(value).lower() in ("true", "yes", "false", "no"):
        return str(value).lower() in ("true", "yes")
    if kind is list and isinstance(value, list):
        return [_value(item if isinstance(item, str) else json.dumps(item), str, name, original) for item in value]
    if kind is not str or not isinstance(value, str) or not is_unicode(value):
        raise Drop("the generator's reply is not the JSON that was asked for", f"`{name}` is {value!r:.100}")
    runs = re.findall(r"\\+", value)
    if all(len(run) % 2 == 0 for run in runs) and "\\\\" not in original:  # it has escaped them twice
        value = value.replace("\\\\", "\\")
    elif all(len(run) == 1 for run in runs) and "\\\\" in original:  # it hasn't escaped the ends of a matrix's rows
        value = re.sub(r"\\(?=[\s\d])", r"\\\\", value)
    return with_latex_restored(value, original).strip()
