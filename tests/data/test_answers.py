"""The grader: True is right, False wrong, and None ungraded."""

from collections import Counter

import pytest
from support import read_lines, shared

from pj.data.answers import grade
from pj.data.rows import answer_text
from pj.data.values import with_digits


@pytest.mark.parametrize(
    ("reply", "truth", "expected"),
    [
        (r"First 3, then \boxed{\frac{1}{2}}.", "0.5", True),
        ("It could be 4. So the answer is 14.", "4", False),
        ("There are seven cats.", "7", True),
        ("It is not red, it is blue.", "red", False),
        ("Red or blue.", "red", False),
        ("A square is shown.", "A", False),
        ("Answer: the square", "B", True),
        ("(B)", "square", True),
        ("12 cm", "12", True),
        (r"\boxed{8:5}", "8: 5", True),
        (r"\boxed{2\sqrt{3}}", "2", False),
        ("", "0", False),
        ("Block (A) uses 4 cubes. So it is block (E).", "A", False),
        ("Take the two numbers. Their mean is 1.5", "2", None),
        ("There are 4 of them. They sit on the large one.", "4", True),
        ("I see a red circle and a blue square. The large one is blue.", "red", None),
        ("It is red. That is plain to see.", "red", True),
        ("Yes, there is no dog.", "no", False),
        ("The answer is 12 because 3+9", "12", True),
        ("To answer: we need to count. There are 4.", "4", True),
        ("The ratio is 3:4.", "4", False),
        ("The ratio is 3:4.", "3:4", True),
        ("It shows 2:30.", "1:15", False),
        ("The point is (2, 5).", "5", False),
        ("The point is (2, 5).", "(2,5)", True),
        ("The point is (5, 2).", "(2,5)", False),
        ("There are twenty-one cubes.", "1", False),
        ("There are twenty-one cubes.", "21", True),
        ("There is no doubt: yes.", "yes", True),
        ("There is no doubt: yes.", "no", False),
        ("No it is not.", "no", True),
        ("(B)\n\nShape C has three sides.", "B", True),
        ("The answer is (b).", "B", True),
        ("There are 3 cats. One of them is sleeping.", "3", True),
        ("There are 5 fruits:\n- 3 apples\n- 2 pears", "2", None),
        ("The correct option is B. Option A is wrong.", "A", None),
        ("The answer is A, which is a square.", "B", False),
        ("5 hours", "5 minutes", False),
        ("5 May", "5 June", None),
        ("XYZ 123", "ABC123", False),
        ("negative three", "3", False),
        ("I can't see it clearly, but it looks like a cat.", "cat", None),
        ("Yes.", "True", True),
        ("The total is 12 (7 + 5).", "12", True),
        ("2 1/2", "2.5", True),
        ("1.5 million", "1500000", True),
        ("答案是B", "B", True),
        ("Yes and no.", "no", None),
        (r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt{2}}", True),
        (r"\boxed{\frac{\sqrt{3}}{2}}", r"\frac{1}{\sqrt{2}}", False),
        (r"The area is $4\pi \text{ cm}^2$.", "4π", True),
        ("The answer is 2(x + 1).", "2x+2", True),
        ("About two thirds of it.", "2/3", True),
        ("It is 25%.", "0.25", True),
        ("It costs $1,200.", "1200", True),
        ("It is -3.", "3", False),
        ("It is 12 mm.", "12 cm", False),
        ("There are 3 or 4.", "4", False),
        ("With 3 red and 2 blue, the total is 5.", "5", True),
        ("I see 3 here and 2 there.", "2", None),
        ("I see 3 here and 2 there.", "7", False),
        ("A dozen.", "12", None),
        ("I can't tell.", "12", False),
        ("There are none.", "0", True),
        ("Apples.", "apple", True),
        ("Pineapples.", "apple", False),
        ("He wants to stay dry.", "to keep the rain off his head", None),
        ("It is a pair.", "['2', 'pair']", True),
        ("It is 2.", answer_text([2, 3]), True),
        ("It is 4.", answer_text(["2", "two"]), False),
        ("It is 2.", "[2, 3]", False),
    ],
)
def test_a_reply_is_graded_by_rule(reply, truth, expected):
    assert grade(reply, truth, "Which?\n(A) circle\n(B) square") is expected


@pytest.mark.parametrize(
    ("question", "reply", "right", "wrong"),
    [
        ("How many cats?", "There are 3 cats next to 2 dogs.", "3", "2"),
        ("How many dogs are beside the cats?", "There are 3 cats next to 2 dogs.", "2", "3"),
        ("How many red cubes are there?", "Two red balls and five red cubes.", "5", "2"),
        ("What is the value in 2019?", "It was 40 in 2019.", "40", "2019"),
        ("How many cats?", "There are no cats, only 2 dogs.", "0", "2"),
        ("Which is bigger?", "The cat is bigger than the dog.", "cat", "dog"),
        ("Is there a dog?", "There are no dogs.", "no", "yes"),
    ],
)
def test_the_question_says_which_part_of_a_reply_is_its_answer(question, reply, right, wrong):
    assert (grade(reply, right, question), grade(reply, wrong, question)) == (True, False)


def test_the_truth_in_a_clause_about_something_else_is_not_right():
    reply, question = "The car is red, and the truck is blue.", "What colour is the car?"
    assert (grade(reply, "red", question), grade(reply, "blue", question)) == (True, None)


def test_numbers_in_words():
    words = "nineteen, sixty, a hundred and five, two thousand three hundred forty-one, the red one, someone"
    assert with_digits(words) == "19, 60, 105, 2341, the red it, someone"


def test_the_grading_agrees_with_mathvisions_own():
    counts = Counter()
    for row in read_lines(shared("mathvision/graded.jsonl")):
        options = "".join(f"\n({letter}) {text}" for letter, text in zip("ABCDE", row["options"], strict=False))
        for response in row["responses"]:
            ours = grade(response["text"], row["answer"], row["question"] + options)
            counts["ungraded" if ours is None else "agreed" if ours == response["correct"] else "differed"] += 1
    print(counts)
    assert (
        counts["agreed"] > 0.97 * (counts["agreed"] + counts["differed"]) and counts["ungraded"] < 0.1 * counts.total()
    )
