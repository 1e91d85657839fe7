"""The graders on replies in other languages, and on numbers of any size. A model wrote them."""

import asyncio
import re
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
        # English with words that other languages have too
        ("MIT enrolls 1,250 students.", "1250", "1.25"),
        ("Each die: 2.125", "2.125", "2125"),
        ("Her son earns $1,250.", "1250", "1.25"),
        ("Los Angeles: 3,898", "3898", "3.898"),
        ("Arrives 5 pm EST, costing $1,500", "1500", "1.5"),
        # Numerals
        ("答案是三点一四。", "3.14", "3"),
        ("答案是3点5。", "3.5", "3"),
        ("答案是三点五万。", "35000", "3.5"),
        ("答案是百分之二点五。", "2.5%", "2"),
        ("答案是两个半小时。", "2.5", "2"),
        ("答案是一个半小时。", "1.5", "1"),
        ("答案是一。", "1", "0"),
        ("答案是三分之一个蛋糕。", "1/3", "3"),
        ("答案是一又二分之一。", "1.5", "0.5"),
        ("答案是12，345。", "12345", "12"),
        ("4×25=100，100+3=103", "103", "100"),
        ("答えは１，２３４円です。", "1234", "1"),
        ("答案是3万5000。", "35000", "300005000"),
        ("小明有12个苹果。这是一个简单的问题。", "12", "1"),
        ("因此，12个是一半。", "12", "1"),
        ("有12个。这是十分简单的。", "12", "10"),
        ("答えは2時間半です。", "2.5", "2"),
        ("답은 2시간 반입니다.", "2.5", "2"),
        ("La réponse est 2 heures et demie.", "2.5", "2"),
        ("The answer is 2 and a half hours.", "2.5", "2"),
        ("The answer is 3 Million.", "3000000", "3"),
        ("Die Antwort ist 3 millionen.", "3000000", "3"),
        ("La respuesta es 2 millones 500 mil.", "2500000", "2000000"),
        ("La réponse est 3 m.", "3", "3000000"),
        ("The answer is 1234.568.", "1234.5678", "1234.5674"),
        # Options and quotation marks
        ("C'est la B.", "B", "C"),
        ("Richtig ist **Antwort C**, da A und B falsch sind.", "C", "B"),
        ("La respuesta correcta es la opción **b)** Lyon.", "B", "A"),
        ("La réponse est « Paris ».", "Paris", "Lyon"),
        ("Ответ: «Москва».", "Москва", "Киев"),
        ("Die Antwort ist „Berlin“.", "Berlin", "Bonn"),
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
        (r"Die Antwort ist $\boxed{1{,}500}$.", ["1500", "1.5"]),
        (r"Die Antwort ist $\boxed{1,234}$.", ["1234", "1.234"]),
        ("La réponse est 1,500.", ["1500", "1.5"]),
        # Ranges and bounds
        ("The answer is 12 to 13.", ["12", "13"]),
        ("The answer is 12–13 days.", ["12", "13"]),
        ("Die Antwort ist 3 bis 5.", ["3", "5"]),
        ("Es sind zwischen 3 und 5.", ["3", "5"]),
        ("La réponse est entre 3 et 5.", ["3", "5"]),
        ("La respuesta es de 3 a 5.", ["3", "5"]),
        ("答案是3到5。", ["3", "5"]),
        ("答案是三或四。", ["3", "4"]),
        ("정답은 12~13입니다.", ["12", "13"]),
        ("Ответ: от 12 до 13.", ["12", "13"]),
        ("The answer is greater than 12.", ["12", "13"]),
        ("The answer is at least 12.", ["12", "13"]),
        ("答えは10未満です。", ["10", "9"]),
        ("Ответ: не более 10.", ["10", "9"]),
        ("答案是100多个。", ["100", "101"]),
        # Two answers
        ("Die Antwort ist B und C.", ["B", "C"]),
        ("La réponse est B et C.", ["B", "C"]),
        ("答案是B和C。", ["B", "C"]),
        (r"\boxed{A} or \boxed{B}", ["A", "B"]),
        (r"\boxed{13} or \boxed{12}", ["12", "13"]),
        (r"\boxed{12 \text{ or } 13}", ["12", "13"]),
        (r"The solutions are $\boxed{2}$ and $\boxed{3}$.", ["2", "3"]),
        (r"$\boxed{\sqrt{3}}$ or $\boxed{\sqrt{2}}$", [r"\sqrt{2}", r"\sqrt{3}"]),
        ("The answer is $12$ or $13$.", ["12", "13"]),
        (r"The answer is $\boxed{12}$ or 13.", ["12", "13"]),
        ("Answer: 12, 13", ["12", "13"]),
        ("Ответ: 2; 3.", ["2", "3"]),
        ("The answer is 12 (or 13 if you count the endpoints).", ["12", "13"]),
        ("Die Antwort ist 12 bzw. 13.", ["12", "13"]),
        ("La réponse est 12, voire 13.", ["12", "13"]),
        # An answer that is taken back
        ("The answer is 12. Wait, I forgot the last box. It should be 14.", ["12", "14"]),
        ("**12**\n\nSorry, 12 was a mistake: it is 14.", ["12", "14"]),
        ("The answer is A. No wait, it's B.", ["A", "B"]),
        ("The answer is Paris. No wait, it's Lyon.", ["Paris", "Lyon"]),
        (r"\boxed{2\pi}. Wait, it should be $4\pi$.", [r"2\pi", r"4\pi"]),
        ("答案是12。等等，我算错了，应该是14。", ["12", "14"]),
        ("정답은 12입니다. 아, 잠깐만요. 다시 계산하면 14입니다.", ["12", "14"]),
        ("Die Antwort ist 12. Moment, das stimmt nicht. Es sind 14.", ["12", "14"]),
        ("La respuesta es 12. Perdón, me equivoqué: son 14.", ["12", "14"]),
        ("Ответ: 12. Стоп, я ошибся, должно быть 14.", ["12", "14"]),
        # A number that is only a part of the value
        ("It takes 3 hours 25 minutes.", ["3", "25"]),
        (r"\boxed{3 \text{ hours } 25 \text{ minutes}}", ["3", "25"]),
        ("Ответ: 3 ч 25 мин.", ["3", "25"]),
        ("답은 2시간 30분입니다.", ["2", "30"]),
        ("The answer is the square root of 3.", ["3", "9"]),
        ("答案是根号3。", ["3", "9"]),
        ("Ответ: корень из 3.", ["3", "9"]),
        ("答案是2的10次方。", ["2", "10"]),
        ("The answer is 2 dozen.", ["2", "12"]),
        ("The answer is 2 and a half million.", ["2", "2.5"]),
    ],
)
def test_an_ambiguous_reply_passes_for_neither_reading(reply, golds):
    grades = [grade_of(gold, reply) for gold in golds]
    assert [(grade.correct, grade.ambiguous) for grade in grades] == [(False, True)] * 2


@pytest.mark.parametrize(
    ("gold", "reply", "question"),
    [
        ("12", "The answer is at least 12.", "What is the smallest number of buses?"),
        ("2", "The answer is 2 dozen.", "How many dozen eggs are there?"),
        ("12", "The answer is 12. Wait, is it? Yes, 12 / 3 = 4.", "?"),
        ("12", "The answer is 12. They wait 5 minutes.", "?"),
        ("12", "The answer is 12. Sorry for the delay!", "?"),
        ("12", "Answer: 12, 3 in each box.", "?"),
        ("12", "The square root of 144 is 12.", "?"),
        ("15", "The price rises from 12 to 15.", "?"),
        ("5", "The difference between 10 and 5 is 5.", "?"),
        ("205", "The answer is 205 minutes, or 3 hours 25 minutes in all.", "?"),
        ("25", "The answer is 25% (or 0.25).", "?"),
        ("0.5", r"$\boxed{\frac{1}{2}}$ or $\boxed{0.5}$", "?"),
        ("2, 3", r"$x = \boxed{3}$ and $x = \boxed{2}$", "?"),
        ("B", "The answer is B. Actually, A is a common trap, so B it is.", "?"),
        ("Paris", "The answer is Paris. Actually, it has been since 987.", "?"),
        ("1250", "The answer is 1,250.", "Wie viele sind es?"),
    ],
)
def test_what_only_looks_like_a_hedge_passes(gold, reply, question):
    assert grade_of(gold, reply, question).correct


@pytest.mark.parametrize(
    ("gold", "reply", "question"),
    [
        ("5", "答案不为5。", "?"),
        ("5", "Ce n'est pas égal à 5.", "?"),
        ("5", "It is not equal to 5.", "?"),
        ("1", "答案是一个负数。", "?"),
        ("3", "答案是三点半。", "?"),
        ("3", "答案是三小时二十分钟。", "?"),
        ("3", "The answer is 3 million.", "Of millions of people, how many?"),
        ("1234", "Die Antwort ist 1.234.", "How many are there?"),
    ],
)
def test_a_number_that_is_denied_or_may_mean_another_fails(gold, reply, question):
    assert not grade_of(gold, reply, question).correct


@pytest.mark.parametrize(
    "reply",
    ["C'est Lyon.", "D'après mes calculs, c'est Lyon.", "정답은 ②번입니다.", "正解は②です。"],
)
def test_an_option_is_found_by_its_text_or_its_number(reply):
    choices = ("Paris", "Lyon", "Marseille", "Nice")
    assert grade_of("B", reply, "Quelle ville ?", choices=choices).correct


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
    may_be_thousands = language == "es" or re.fullmatch(r"-?\d{1,3},\d\d0", text)
    assert grade.correct or (may_be_thousands and grade.ambiguous)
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
