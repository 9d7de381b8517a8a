"""Seeded property tests of the verdict parser and the readers."""

import csv
import io
import json
from contextlib import suppress
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import noise

from pj.data.rows import read_cases
from pj.images import load_image
from pj.reward import parse_scores
from pj.runtime.errors import UnusableRow, UserError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def pieces(*choices, longest=8):
    return st.lists(st.sampled_from(choices), max_size=longest).map("".join)


PROSE = pieces(" ", "\n", "7", "10", "<", ">", "answer", "é", "٩")
TAGS = ["<think>", "</think>", "<answer>", "</answer>"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@st.composite
def verdicts(draw):
    """(thinking, what follows it, the scores), in the right format."""
    scores, gap = draw(st.lists(st.integers(1, 10), min_size=1, max_size=10)), pieces(" ", "\n", longest=2)
    prose = PROSE.filter(lambda text: "<answer>" not in text)
    answers = [f"{draw(prose)}<answer>{draw(gap)}{score}{draw(gap)}</answer>" for score in scores]
    return draw(pieces("<think>", "<answer>", "</answer>", "3", " ")), "".join(answers) + draw(prose), scores


@seeded
@given(verdicts(), st.integers(1, 10))
def test_a_verdict_gives_its_scores_whatever_was_thought(verdict, responses):
    thinking, answers, scores = verdict
    assert parse_scores(f"{thinking}</think>{answers}", len(scores)) == scores
    assert (parse_scores(f"{thinking}</think>{answers}", responses) is None) == (responses != len(scores))


@seeded
@given(verdicts(), st.sampled_from(TAGS), st.data())
def test_a_stray_tag_or_a_cut_spoils_a_verdict(verdict, tag, data):
    thinking, answers, scores = verdict
    at = data.draw(st.integers(0, len(answers)))
    assert parse_scores(f"{thinking}</think>{answers[:at]}{tag}{answers[at:]}", len(scores)) is None
    whole = f"{thinking}</think>{answers}"
    cut = data.draw(st.integers(0, whole.rindex("</answer>") + len("</answer>") - 1))
    assert parse_scores(whole[:cut], len(scores)) is None


@seeded
@given(st.integers(-20, 120).map(str) | pieces(*"0123 .-+/e٩"))
def test_only_a_whole_number_from_1_to_10_is_a_score(text):
    is_score = text.isascii() and text.strip().isdigit() and 1 <= int(text) <= 10
    assert parse_scores(f"</think><answer>{text}</answer>", 1) == ([int(text)] if is_score else None)


TEXT = (pieces(*',;|\t"\n\\[]{} a7', "\u2028", "\x85", "\ufeff", "三", "🙂") | st.text()).filter(
    lambda text: text.strip() and "\r" not in text  # a table reads a blank cell as none, and any line end as \n
)


@st.composite
def rows(draw):
    responses = draw(st.lists(TEXT, min_size=1, max_size=10))
    ranking = "".join(draw(st.permutations("ABCDEFGHIJ"[: len(responses)])))
    return {"id": draw(st.integers(-99, 2**53)), "question": draw(TEXT), "responses": responses, "ranking": ranking}


def as_text(rows, suffix, separator=",", newline="\n"):
    if suffix == "jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + newline for row in rows)
    if suffix == "json":
        return json.dumps(rows, ensure_ascii=False, indent=1).replace("\n", newline)
    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n")
    writer.writerow(["id", "question", "ranking", *(f"response_{i}" for i in range(1, 11))])
    writer.writerows([r["id"], r["question"], r["ranking"], *[*r["responses"], *[""] * 10][:10]] for r in rows)
    return text.getvalue().replace("\n", newline)


@seeded
@given(
    st.lists(rows(), min_size=1, max_size=3),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_what_is_written_is_read_back(folder, written, encoding, separator, newline):
    for suffix in ("jsonl", "json", "csv"):
        (folder / f"a.{suffix}").write_bytes(as_text(written, suffix, separator, newline).encode(encoding))
    pq.write_table(pa.Table.from_pylist(written), folder / "a.parquet")
    for suffix in ("jsonl", "json", "csv", "parquet"):
        cases, skipped = read_cases(str(folder / f"a.{suffix}"), "train")
        read = [{"id": c.id, "question": c.question, "responses": [*c.responses], "ranking": c.ranking} for c in cases]
        assert (read, skipped) == (written, [])


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | pieces(*'],"\\ aé'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab]"), inner),
    max_leaves=6,
)


GOOD = {"id": 1, "question": "Q", "responses": ["a", "b"], "ranking": "AB"}
FIELDS = [*GOOD, "images", "image", "answer", "caption", "completion", "prompt", "reward_model", "__normalized__"]


@seeded
@given(st.lists(st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2), max_size=6))
def test_every_line_is_a_case_or_is_listed(folder, changes):
    (path := folder / "odd.jsonl").write_text(as_text([GOOD | change for change in [{}, *changes]], "jsonl"), "utf-8")
    cases, skipped = read_cases(str(path), "train")
    assert sorted(row.where for row in cases + skipped) == [f"{path}, line {i + 1}" for i in range(len(changes) + 1)]


def damaged(content, data):
    at = data.draw(st.integers(0, len(content)))
    return content[:at] + data.draw(st.binary(max_size=3)) + content[at + data.draw(st.sampled_from([0, 1, 3, 999])) :]


@settings(seeded, max_examples=400)
@given(st.sampled_from(["jsonl", "json", "csv", "parquet"]), st.data())
def test_a_damaged_file_never_gives_a_traceback(folder, suffix, data):
    pq.write_table(pa.Table.from_pylist([GOOD] * 2), parquet := io.BytesIO())
    content = parquet.getvalue() if suffix == "parquet" else as_text([GOOD] * 2, suffix).encode()
    (path := folder / f"damaged.{suffix}").write_bytes(damaged(content, data))
    try:
        read_cases(str(path), "train")
    except UserError as error:
        assert str(path) in str(error)


@pytest.mark.filterwarnings("ignore::Warning:PIL")
@seeded
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "TIFF", "QOI"]), st.data())
def test_a_damaged_picture_never_gives_a_traceback(kind, data):
    noise(4, 4).save(picture := io.BytesIO(), kind)
    with suppress(UnusableRow), patch("pj.images.MAX_PIXELS", 10**6):  # a damaged size may be huge
        assert load_image(damaged(picture.getvalue(), data)).mode == "RGB"
