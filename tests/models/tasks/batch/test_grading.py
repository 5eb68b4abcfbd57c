"""Which option an answer chooses, and whether an answer is the expected one. The strings are model-labelled."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.tasks.batch.boxes import grade_boxes
from models.tasks.batch.choices import choices_in, read_choices
from models.tasks.batch.grading import grade
from models.tasks.batch.results import Score

CITIES = {"A": "London", "B": "Paris", "C": "Rome", "D": "New York"}
LISTED = "A. London\nB. Paris\nC. Rome\nD. New York"
CHOSEN = {
    "B": [
        *("B", "b", "B.", "(B)", "(b)", "[B]", "B)", "B:", " B\n", "**B**", "*B*", "`B`", '"B"', "'B'.", "“B”", "Ｂ"),
        *("B. Paris", "B) Paris", "(B) Paris", "B: Paris", "B, Paris", "B - Paris", "B (Paris)", "**B. Paris**"),
        *("Paris", "paris.", "Paris (B)", "It is Paris.", "The city in the picture is Paris.", "B Paris"),
        *("It is B.", "It's B", "I think B.", "I think it is B", "I'd say B.", "I choose B", "I pick (B)."),
        *("I would go with B.", "Probably B", "My answer is B.", "Option B", "Option B.", "Choice B is correct."),
        *("The answer is B", "The answer is: B", "The answer is **B**.", "the answer is b.", "Answer: B", "ANSWER: B"),
        *("Answer: (b)", "Answer:\nB", "Final answer: B", "**Answer:** B", "The correct option is B."),
        *("The best answer is B. Paris.", "The answer to this question is B.", "B is the correct answer."),
        *("B is correct, and A is wrong.", "B because of the tower.", "B. The tower stands there, unlike in Rome."),
        *(r"\boxed{B}", r"$\boxed{B}$", r"\[ \boxed{\text{B}} \]", r"So \boxed{\textbf{(B)}}.", r"\boxed{B. Paris}"),
        *("<answer>B</answer>", "<answer> Paris </answer>", "<think>A or C?</think>\nB", "<answer>B"),
        *("<|begin_of_box|>B<|end_of_box|>", '{"answer": "B"}', '```json\n{"why": "Not A", "answer": "B"}\n```'),
        *("答案是B", "答案：B", "答案是 B。", "选B", "我选择B", "正确选项是B", "B。", "答案应该是B，不是A"),
        *("A tower is in view.\n\nB", "Rome has none, and C is far.\n**B**", "B\n\nA tower is in view."),
        *("It is not A. It is B.", "Not A, but B.", "A is incorrect. B is correct.", "It isn't Rome, it's Paris."),
        *("The answer is A. Wait, no. The answer is B.", "The answer is B, not C.", "The answer is not A; it is B."),
        *("Option C is wrong. The answer is B because it has the tower.", "A, C and D are wrong, so B."),
        *(f"{LISTED}\n\nThe answer is B.", f"{LISTED}\n\nB", "A tall tower is shown, so the answer is B."),
        *("I believe the answer is B, since A is in England.", "B rather than A", "Between A and B, I choose B."),
        *("The answer is B. Option A is a city in England.", "The answer is B. A tower is in view."),
    ],
    "A": ["A", "A.", "A. Not B", "The answer is A.", "It is A.", "A, London", "Option A fits.", "A because of Big Ben"],
    "C": [
        "The answer is C. The answer A is incorrect.",
        "Answer: C\nThe answer is not B.",
        "If the answer is A, a bridge would show. None does, so C.",
        "The answer is C. The wrong answer is D.",
    ],
    "D": ["D", "new york", "D. New York", "It looks like New York.", "The answer would be D", f"{LISTED}\nD"],
    "": [
        *("", "I cannot tell.", "A cat is on the mat.", "The answer is a cat", "The answer is Berlin", "E", "A.I. did"),
        *("A or B", "(A) or (B)", "The answer is B or C", "A/B", "A, B", "Either A or B.", "Paris or Rome", LISTED),
        *("It is not B.", "B is wrong.", "It shows vitamin B tablets.", "It is 20°C there.", "None of the above"),
        *("Because it is so", "Plan B", "The answer is either Paris or Rome."),
    ],
}


@pytest.mark.parametrize("letter", CHOSEN)
def test_the_choice_is_read_from_what_models_write_around_it(letter):
    read = {answer: grade(answer, "B", CITIES) for answer in CHOSEN[letter]}
    assert {answer: one.choice for answer, one in read.items() if one != (letter == "B", letter)} == {}


def test_an_options_own_words_are_no_letter_and_no_other_option():
    germs = read_choices(["E. coli", "E. faecalis", "Vitamin C", "red car", "car"])
    answers = ["E. coli", "It is E. faecalis.", "E. faecalis, I think", "It is vitamin C.", "A red car.", "E", "E. car"]
    assert "".join(grade(answer, "A", germs).choice for answer in answers) == "ABBCDEE"
    numbers = read_choices([1, 1.5, 15])
    assert [grade(answer, "A", numbers).choice for answer in ("1.5", "There are 15.", "150")] == ["B", "C", ""]
    assert [grade(answer, "AC", CITIES).is_correct for answer in ("C, A", "Answer: A and C", "A")] == [
        True,
        True,
        False,
    ]


def test_a_question_may_list_its_options_itself():
    for question in (f"Which?\n{LISTED}\nAnswer.", "Which? Options: A: London, B: Paris, C: Rome, D: New York"):
        assert choices_in(question) == CITIES
    assert choices_in("Is it E. coli or A. baumannii?") == {}


RIGHT = {
    "Red car": ["red  CAR.", " Red car\n", '"Red car"', "The answer is red car.", r"\boxed{\text{red car}}"],
    "Paris": ["It is Paris.", "<answer>Paris</answer>", "I see a tower.\nParis", "Paris\n\nThe tower is in full view."],
    "两只猫": ["两只 猫。", "答案是两只猫"],
    "B": ["(B)", "It is B.", "B, Paris", r"\boxed{B}"],
    "(C) Rome": ["C", "rome", "C. Rome"],
    "E. coli": ["e. coli", "It is E. coli."],
    "yes": ["Yes.", "Yes, there is a dog."],
    "<answer> 3 </answer>": ["3", "three", "There are 3 cats.", "<think>4?</think><answer>3.0</answer>"],
    3: ["3", "3.", "3.0", "+3", "3 cm", "The answer is 3. I counted them."],
    0.5: ["1/2", ".5", "50%", r"\boxed{\frac{1}{2}}", "0.50"],
    "1,200": ["1200", "$1,200.00", "1.2e3"],
    "-4": ["−4", "-4.0"],
}
WRONG = {
    "Red car": ["A red car", "", "It is not red car"],
    "E. coli": ["E. faecalis", "E", "The answer is E", "coli"],
    "J. Smith": ["J. Doe", "A. Smith"],
    "B": ["Because", "The answer is Berlin", "A. Not B"],
    "no": ["Not sure", "No idea", "Yes, no doubt."],
    "12": ["1 2", "120", "1.2", "-12", "12 or 13", "12 million", "12k", "It is not 12", "12/0", "1,2"],
    "5 kg": ["5 g"],
    "007": ["7"],
    "12345678901234567890": ["12345678901234567891"],
    1: ["true"],
}


def test_text_is_taken_out_and_compared_and_numbers_go_by_value():
    for table, verdict in ((RIGHT, True), (WRONG, False)):
        assert [(a, e) for e, answers in table.items() for a in answers if grade(a, e, {})[0] != verdict] == []
    assert grade('```json\n{"b": 2, "a": 1}\n```', {"a": 1, "b": 2}, {}).is_correct
    assert grade("Cat", ["kitten", "cat"], {}).is_correct


@pytest.mark.parametrize(
    ("expected", "text", "verdict"),
    [
        ([10, 10, 50, 50], "It is at [11, 12, 50, 52].", True),
        ("[10, 10, 50, 50]", '{"bbox_2d": [30, 30, 70, 70]}', False),
        ("[0.1, 0.1, 0.5, 0.5]", "[0.1, 0.12, 0.5, 0.5]", True),
        ("<|box_start|>(100,200),(500,800)<|box_end|>", "cat(110,190),(500,790)", True),
        ([[0, 0, 40, 40], [50, 50, 90, 90]], "[50, 51, 90, 90] and [0, 0, 41, 40]", True),
        ([[0, 0, 40, 40], [50, 50, 90, 90]], "[0, 0, 41, 40]", False),
        ([0, 0, 40, 40], "[50, 51, 90, 90] and [0, 0, 41, 40]", False),
        ([0, 0, 40, 40], "I see none.", False),
        ([1, 2, 3, 4], "[1, 2, 3, 5]", None),
    ],
)
def test_boxes_go_by_their_overlap(expected, text, verdict):
    assert grade_boxes({"file": "a.png", "text": text}, expected, (), "Q") is verdict


@given(st.lists(st.sampled_from([*"AB(){}$\\\n.,/0e- ", "answer is ", r"\boxed{", "<answer>", "Paris"])).map("".join))
def test_any_answer_gets_a_verdict(answer):
    assert grade(answer, "B", CITIES).choice in ("", *CITIES)
    assert grade(answer, answer, {}).is_correct or not answer.strip() or grade(answer, answer, {}).choice == ""


def test_the_interval_is_wilsons():
    assert Score(correct=9, graded=10).wilson_interval() == (0.5958, 0.9821)
    assert Score(correct=0, graded=5).wilson_interval() == (0, 0.4345)
