"""The graders on replies in other languages, and on numbers of any size. A model wrote them."""

import asyncio
from decimal import Decimal

import pytest
from babel.numbers import format_decimal
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import thinkclock
from tests.scripted import Direct, Script
from tests.tasks.test_default_grader import grade_of
from thinkclock.core.chat import Request
from thinkclock.core.tasks import FinalAnswer, Task, UngradedError
from thinkclock.tasks.graders import load_grader

FRAMES = {
    "en": "The answer is {}.",
    "de": "Die Antwort ist {}.",
    "fr": "La réponse est {}.",
    "es": "La respuesta es {}.",
    "ru": "Ответ: {}.",
    "zh": "答案是{}。",
    "ja": "答えは{}です。",
    "ko": "정답은 {}입니다.",
}


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        (r"\boxed{1.1 \times 10^{-34}}", "1.1e-34", r"6.6 \times 10^{-34}"),
        ("It is 6.6 × 10⁻³⁴ J s.", r"6.6 \times 10^{-34}", "6.6"),
        (r"\boxed{\frac{1}{32!}}", r"\frac{1}{32 \cdot 31!}", r"\frac{1}{30!}"),
        (r"\boxed{\frac{\sqrt{2}}{10^{9}}}", r"\sqrt{2} \cdot 10^{-9}", r"\sqrt{3} \cdot 10^{-9}"),
        (r"\boxed{(10^{-9}, 2)}", "(0.000000001, 2)", "(0.000000002, 2)"),
        (r"\boxed{10^{-20}}", "1e-20", "0"),
        ("1234567.2", "1234567.20", "1234567.1"),
        ("0.3333333", "1/3", "0.3333334"),
        ("It falls to –3.", "-3", "3"),
        ("The answer is $1.5M.", "1500000", "1.5"),
        ("Die Antwort ist 3,5.", "3.5", "5"),
        (r"\boxed{3{,}5}", "3.5", "5"),
        ("12,75 euros", "12.75", "75"),
        ("Das kostet insgesamt 1.234,50 €.", "1234.5", "1.234"),
        ("Die Antwort lautet 1.234.", "1234", "1.234"),
        ("Der Gewinn ist 70,000 Dollar.", "70000", "70"),
        ("Die Antwort ist 1,5 Millionen.", "1500000", "1.5"),
        ("Die Antwort ist 2 Billionen.", "2000000000000", "2000000000"),
        ("Die Antwort ist drei.", "3", "2"),
        ("Es sind 12 Äpfel, nicht 13.", "12", "13"),
        ("Die Antwort ist 12. Probe: 12 + 3 = 15.", "12", "15"),
        ("La réponse est 1 234,5 euros.", "1234.5", "234.5"),
        ("La réponse est moins 4.", "-4", "4"),
        ("La respuesta es 3 mil millones.", "3000000000", "3000"),
        ("Ответ: 2,5 млн рублей.", "2500000", "2.5"),
        ("答案是３５０。", "350", "35"),
        ("所以一共有42个苹果。", "42", "1"),
        ("答案是三百五。", "350", "305"),
        ("答案是一万零五。", "10005", "15000"),
        ("答案是十二。", "12", "2"),
        ("答案是1.5万元。", "15000", "1.5"),
        ("答案是5千克。", "5", "5000"),
        ("答案是三分之二。", "2/3", "3"),
        ("答案是负8。", "-8", "8"),
        ("答案是12，而不是13。", "12", "13"),
        ("答えは3万5000円です。", "35000", "5000"),
        ("13ではなく12です。", "12", "13"),
        ("정답은 1억 2천만 원입니다.", "120000000", "1"),
        ("答案是B。A和C都不对。", "B", "C"),
        ("正解はCです。", "C", "A"),
        ("정답은 (D)입니다.", "D", "A"),
        ("A ist falsch. Die richtige Antwort ist C.", "C", "A"),
        ("La respuesta correcta es la opción B, no la A.", "B", "A"),
        ("La bonne réponse est la C.", "C", "A"),
        ("Ответ: Б", "B", "A"),
        ("答案是巴黎。", "巴黎", "里昂"),
        ("答えは東京です。", "東京", "京都"),
        ("Ответ: Война или мир", "Война или мир", "мир"),
    ],
)
def test_a_reply_passes_for_its_own_gold_and_not_for_a_misreading(reply, right, wrong):
    assert grade_of(right, reply).correct, grade_of(right, reply)
    assert not grade_of(wrong, reply).correct


@pytest.mark.parametrize(
    ("reply", "golds"),
    [
        ("Der Preis ist 2.5 mal so hoch. Die Antwort ist 1.234.", ["1234", "1.234"]),
        (r"Die Antwort ist \boxed{3.142}", ["3142", "3.142"]),
        ("La réponse est 1.234.", ["1234", "1.234"]),
        ("La respuesta es 1,234.", ["1234", "1.234"]),
        ("Die Antwort ist 12 oder 13 Äpfel.", ["12", "13"]),
        ("答案是12或13。", ["12", "13"]),
        ("Ответ: В", ["B", "C"]),
    ],
)
def test_an_ambiguous_reply_passes_for_neither_reading(reply, golds):
    grades = [grade_of(gold, reply) for gold in golds]
    assert [(grade.correct, grade.ambiguous) for grade in grades] == [(False, True)] * 2


def test_a_bare_number_and_a_gold_go_by_the_language_of_the_question():
    assert grade_of("1234", "1.234", "Wie viele Äpfel sind es?").correct
    assert grade_of("1.234", "1.234", "How many are there?").correct
    assert grade_of("3,5", "Die Antwort ist 3,50.", "Wie viele Liter sind es?").correct


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    digits=st.integers(1, 10**9),
    exponent=st.integers(-40, 20),
    sign=st.sampled_from([1, -1]),
    language=st.sampled_from(list(FRAMES)),
    is_scientific=st.booleans(),
    place=st.integers(0, 9),
    factor=st.sampled_from(["0.001", "0.1", "2", "10", "1000", "1e6"]),
)
def test_no_reply_passes_for_a_gold_that_is_off_by_a_factor_a_sign_or_a_digit(
    digits, exponent, sign, language, is_scientific, place, factor
):
    def written(number):
        places = max(0, -number.as_tuple().exponent)
        pattern = "#,##0" + ("." + "0" * places if places else "")
        return format_decimal(number, pattern, locale=language)

    value = Decimal(sign * digits).scaleb(exponent)
    assume(is_scientific or -15 < exponent < 15)
    text = written(value)
    assume(not text.endswith((",000", ".000")) or exponent >= 0)  # read as thousands, by design
    if is_scientific:
        mantissa = value.scaleb(-value.adjusted())
        assume(not str(mantissa).endswith(".000"))
        text = rf"{written(mantissa)} \times 10^{{{value.adjusted()}}}"
    reply = FRAMES[language].format(text)

    grade = grade_of(f"{value:f}", reply)
    assert grade.correct or (language == "es" and grade.ambiguous)
    one_digit = Decimal(sign).scaleb(exponent + place % len(str(digits)))
    for other in (-value, value * Decimal(factor), value + one_digit):
        assert not grade_of(f"{other:f}", reply).correct


def test_a_run_says_how_many_replies_were_ambiguous(tmp_path):
    model = Direct(Script(length=0, answer=lambda *_: "La réponse est 1.234."))
    tasks = [{"prompt": "Combien ?", "answer": "1234"}]
    run = thinkclock.measure(model=model, tasks=tasks, budgets=[0], out=tmp_path, check=False)
    figures = {"trials": 3, "example": "1234 or 1.234"}
    assert {"code": "ambiguous_replies", "figures": figures} in run.notices


def test_a_pattern_that_backtracks_without_end_leaves_its_trial_ungraded():
    task = Task("t", Request.of_prompt("?"), r"^(a|aa)+$")
    with pytest.raises(UngradedError, match="took over"):
        asyncio.run(load_grader("regex")(FinalAnswer("a" * 200 + "!"), task))
