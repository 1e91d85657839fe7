"""The grader for numbers: finding the value that a reply commits to, and comparing it.

The search never looks at the gold answer. A reply that mentions it in passing earns nothing.

Plain numbers are compared exactly, here. math-verify rounds to six decimals, and reads 1e-10 as
e - 10. It gets everything else: fractions in LaTeX, roots, powers and products.
"""

import re
import unicodedata
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from thinkclock.core.errors import quoted
from thinkclock.core.tasks import FinalAnswer, Grade, Task
from thinkclock.tasks.graders.hedges import hedge_around
from thinkclock.tasks.graders.maths_process import are_equivalent
from thinkclock.tasks.graders.numerals import DIGITS, without_spaced_thousands
from thinkclock.tasks.graders.prose import (
    MarkedAnswer,
    admits_an_error,
    bold_in,
    content_of,
    is_concluding,
    marks_in,
    maths_in,
    second_thoughts_on,
    sentences_of,
    without_closing_check,
    without_latex_text,
    without_maths_delimiters,
)

_PLAIN = re.compile(
    rf"(?P<sign>[-+]?)[$€£]?(?P<second_sign>-?)(?:(?P<whole>\d{{1,9}}) (?=\d+/))?"
    rf"(?P<digits>{DIGITS})(?:/(?P<divisor>[1-9]\d{{0,99}}))? ?(?P<percent>%?)"
)
_UNIT = re.compile(
    # A lone letter such as x or n is a variable, and no unit.
    r"(?<=[\d}%]) *(?:°[CF]?|(?![abcinxyzπ]\b)[^\W\d][^\d\\=+^{}]*(?:\^\{?[23]\}?)?)\.?$"
)
_SUPERSCRIPTS = str.maketrans("⁻⁺⁰¹²³⁴⁵⁶⁷⁸⁹", "-+0123456789")
_SCIENTIFIC = re.compile(
    r"(?<![\d.^/])(?<![/^] )(\d{1,99}(?:\.\d{1,99})?)"
    r" ?(?:\\times|\\cdot|[x*·\N{MULTIPLICATION SIGN}]) ?10"
    r"(?:\^ ?[{(]([-+]?\d{1,3})[})]|\^([-+]?\d{1,3})|([⁻⁺]?[⁰¹²³⁴⁵⁶⁷⁸⁹]{1,3}))(?![\d^])"
)
_RELATIVE_TOLERANCE = Fraction(1, 10**6)
_FLOAT_NOISE = Fraction(1, 10**15)
_COARSEST_TRUNCATION = Fraction(1, 10**4)
"""At a coarser place than this, such as cents, only a correctly rounded gold is the same."""


@dataclass(frozen=True)
class PlainNumber:
    """A number as it is written.

    Attributes:
        value: Its exact value.
        is_percent: Whether a percent sign follows it.
        last_place: The worth of its last decimal, such as 1/100; 0 if it has no decimals.
    """

    value: Fraction
    is_percent: bool
    last_place: Fraction = field(default=Fraction(0), compare=False)

    def times(self, factor: Fraction) -> "PlainNumber":
        """The same, in another unit."""
        return PlainNumber(self.value * factor, self.is_percent, self.last_place * factor)


def tidied(text: str) -> str:
    r"""A value without the LaTeX and the Unicode that only dress it.

    >>> tidied(r"\$7{,}300"), tidied(r"12\,400"), tidied(r"25\,\text{m}^2")
    ('$7,300', '12400', '25 m^2')
    """
    text = without_latex_text(text).replace("\N{MINUS SIGN}", "-")
    text = text.replace("{,}", ",").replace("\\!", "").replace("\\$", "$").replace("\\%", "%")
    text = without_spaced_thousands(text)
    text = re.sub(r"\^\{?\\circ\}?", "°", text)
    text = re.sub(r"(?<![\w)])[\u2010-\u2013](?=[$€£]?\d)", "-", text)  # a dash for a minus
    text = re.sub(r"\\[,;]|~", " ", text).strip()
    return _SCIENTIFIC.sub(_with_exponent, text)


def _with_exponent(number: re.Match[str]) -> str:
    mantissa, *exponent = number.groups("")
    return f"{mantissa}e{''.join(exponent).translate(_SUPERSCRIPTS)}"


def plain_number(text: str) -> PlainNumber | None:
    """The number that a text is, such as -$1,234.50, 2 1/2 or 25%; None if it is anything else."""
    written = _PLAIN.fullmatch(tidied(text))
    if written is None:
        return None
    digits = written["digits"].replace(",", "")
    value = Fraction(digits) / int(written["divisor"] or 1)
    value += int(written["whole"] or 0)
    if "-" in (written["sign"], written["second_sign"]):
        value = -value
    last_place = Fraction(0)
    if "." in digits and not written["divisor"]:
        last_place = Fraction(10) ** int(Decimal(digits).as_tuple().exponent)
    return PlainNumber(value, bool(written["percent"]), last_place)


def result_of(statement: str) -> str:
    """The value at the end of a calculation, without its unit.

    >>> result_of("A = 5 * 5 = 25 m^2")
    '25'
    """
    without_modulus = re.sub(r"\\pmod ?\{\d+\}", "", tidied(statement))
    value = re.split(r"=|≈|\\approx|\\equiv", without_modulus)[-1].strip()
    return _UNIT.sub("", value.replace("²", "^2").replace("³", "^3")).strip()


async def same_value(gold: str, stated: str) -> bool:
    """Whether a stated value or calculation comes to the gold, which is a plain number."""
    expected = plain_number(gold)
    assert expected is not None
    # In "1/3 ≈ 0.33", the exact value is stated just as much as the rounded one.
    exact = plain_number(result_of(re.split(r"≈|\\approx", stated)[0]))
    if exact is not None and _same_number(expected, exact):
        return True
    result = result_of(stated)
    found = plain_number(result)
    if found is not None:
        return _same_number(expected, found)
    if not re.search(r"\d", result) or re.fullmatch(r"\d+:\d\d", result):
        return False  # words, or a time of day, which math-verify would take for a division
    percent = "\\%" if expected.is_percent else ""
    return await are_equivalent(_as_latex(expected.value) + percent, latex_of(result))


def _same_number(expected: PlainNumber, found: PlainNumber) -> bool:
    """Whether two numbers match: exactly for an integer gold, or else but for rounding."""
    # With a percent sign on one side only, 25% may have been asked for as 25 or as 0.25.
    readings = [found]
    if found.is_percent != expected.is_percent:
        readings.append(found.times(Fraction(1, 100) if found.is_percent else Fraction(100)))
    return any(each.value == expected.value or _is_rounded(expected, each) for each in readings)


def _is_rounded(expected: PlainNumber, found: PlainNumber) -> bool:
    """Whether one number is the other, given to fewer decimals but still to many.

    A third can only be written out approximately. Two numbers with as many decimals have to be
    equal, however large or small they are.
    """
    if expected.value.denominator == 1 or expected.last_place == found.last_place:
        return False
    gap = abs(expected.value - found.value)
    last_place = max(expected.last_place, found.last_place)
    is_rounded = gap <= found.last_place / 2 or gap < last_place <= _COARSEST_TRUNCATION
    return gap <= abs(expected.value) * (_RELATIVE_TOLERANCE if is_rounded else _FLOAT_NOISE)


def _as_latex(value: Fraction) -> str:
    return str(value) if value.denominator == 1 else f"{Decimal(repr(float(value))):f}"


def latex_of(calculation: str) -> str:
    """A calculation in prose, with the signs that math-verify does not read replaced."""
    calculation = re.sub(r"√\(?(\d+)\)?", r"\\sqrt{\1}", calculation)
    calculation = re.sub(r"(?<=\d) x (?=\d)|\N{MULTIPLICATION SIGN}", r" \\times ", calculation)
    calculation = re.sub(r"(?<![\w.])([\d.]+)e([-+]?\d+)\b", r"(\1 \\times 10^{\2})", calculation)
    calculation = calculation.replace("²", "^2").replace("³", "^3")
    return re.sub(r"\\?%", r"\\%", re.sub(r"\\?\$", "", calculation))


_ROOT_OR_FRACTION = r"(?:\\[dt]?frac\{[^{}]*\}\{[^{}]*\}|\\sqrt\{[^{}]*\}|√\d+|\\pi|π)"
_TERM = (
    rf"\(?-?[$€£]?-?(?:(?:\d+ (?=\d+/\d))?{DIGITS}(?:{_ROOT_OR_FRACTION}|[xyzn]\b)?"
    rf"|{_ROOT_OR_FRACTION}|(?<![/'])(?<!\d )[a-z]\b(?= ?[-+*^=])|(?<=[-+*] )[xyzn]\b)%?\)?"
)
_OPERATOR = r"(?: ?(?:[-+*/^=≈÷·\N{MULTIPLICATION SIGN}]|\\times|\\cdot|\\div) ?| x |:)"
_CALCULATION = re.compile(rf"(?<![\w.^/]){_TERM}(?:{_OPERATOR}{_TERM}){{0,50}}")
"""A number, with any that operators join to it: `391`, `17 * 23 = 391`, `2√3` or `9:40`."""

_NEGATED = re.compile(r"(?:\bnot|n't|rather than|instead of)(?: be| have| equal to| equal)? $")
_ALTERNATIVE = re.compile(r"(?: \w+)?,? or (?:maybe |perhaps |possibly )?")
_MOST_ALTERNATIVES = 3
"""How many of a sentence's last values are checked for a hedge such as "12 or 13"."""
_MOST_CANDIDATES = 50
"""Limits the values considered in one sentence, since a reply that loops may have thousands."""
_ASIDE = re.compile(r" \([^()]*[a-zA-Z]{3}[^()]*\)")
_RETRACTION = re.compile(r"\b(?:wait,? no|no,? wait|scratch that|that's wrong)\b", re.IGNORECASE)
_BESIDE_THE_POINT = re.compile(
    r"^\(|^if\b[^=]*\bwould\b[^=]*$|^that(?:'s| is) (?:about|roughly|around)\b"
    r"|\bcommon (?:mistake|error)",
    re.IGNORECASE,
)
"""A sentence that adds a remark to an answer that has been given."""
_GIVING_UP = re.compile(r"\b(?:can't|cannot|unable to) (?:be )?(?:determine|tell|answer|say)")
_TRAILING_CLAUSE = re.compile(r", (?:after|following|i\.e\.|or about|or roughly|and \w+ was)")
_CIRCUMSTANCE = r"\b(?:from|for|over|after|across|during) (?:the |all )?"
"""What stands before a number that says how or when, as in "$18 a day from 9 eggs"."""

_SCALES = {"hundred": 100, "k": 10**3, "M": 10**6, "B": 10**9, "bn": 10**9}
"""Those that `languages` does not have. The letters also name units, unless they follow money."""
_SCALED = re.compile(rf"(?<![\d,.])(?:({DIGITS})( hundred|k|bn)|(?<=[$€£])({DIGITS})([MB]))\b")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_AND_A_HALF = re.compile(
    r"(?<![\d./])(\d{1,3})( [^\W\d]{1,20})? and a half\b(?!-| of\b| (?:thousand|\w{1,3}illion))"
)
_BELOW_ZERO = re.compile(r"(?<![\d.])(\d[\d.]{0,20})((?: degrees|°[CF]?)? below zero)")
_SMALL_NUMBERS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    *("nineteen", "twenty"),
)
_CHANGE_A_NUMBER = {
    "not",
    "half",
    "third",
    "thirds",
    "quarter",
    "quarters",
    "hundred",
    "minus",
    "negative",
    *("thousand", "million", "billion", "trillion", "dozen"),
}
_MOST_WORDS = 8


class StatedNumber(NamedTuple):
    """The number or calculation that a reply gives.

    Attributes:
        text: It, as written.
        is_ambiguous: Whether `text` is several values, a range or a bound, and so cannot pass.
    """

    text: str
    is_ambiguous: bool = False

    @classmethod
    def either(cls, *values: str) -> "StatedNumber":
        """What a reply gives when it offers several values."""
        return cls(" or ".join(values), is_ambiguous=True)


async def grade_number(answer: FinalAnswer, gold: str, task: Task) -> Grade:
    """Compare the number that a reply commits to with the gold one."""
    if plain_number(gold) is None:
        raise ValueError(f"the answer {quoted(gold)} is not a number")
    stated = stated_number(answer, task.request.prompt)
    if stated is None:
        return Grade.not_found()
    if stated.is_ambiguous:
        return Grade(False, stated.text, ambiguous=True)
    return Grade(await same_value(gold, stated.text), stated.text)


def stated_number(answer: FinalAnswer, question: str) -> StatedNumber | None:
    """The value that a reply commits to: one that it marks, or else that of its conclusion."""
    reply = _after_any_retraction(in_digits(without_latex_text(answer.text)))
    for mark in marks_in(reply):
        value = _marked_value(mark, question)
        if value is not None:
            return _unless_retracted(value, replace(answer, text=reply[mark.at :]), question)

    sentences = sentences_of(without_closing_check(reply))
    with_numbers = _claims_among(sentences)
    if not with_numbers:
        return _stated_in_words(reply)
    opening = with_numbers[0]
    conclusion = with_numbers[-1]

    if is_concluding(conclusion) and not (answer.is_cut_off and conclusion is sentences[-1]):
        return _value_of_conclusion(conclusion, question)
    # Some replies give the answer first, and then show why.
    if opening is sentences[0] and not _bold_values(conclusion) and _announces(opening):
        value = _value_of_conclusion(opening, question)
        return _unless_retracted(value, replace(answer, text=reply), question)
    if answer.is_cut_off:
        return None  # it was still working, and its last number is only a step
    return _value_of_conclusion(conclusion, question)


def _after_any_retraction(reply: str) -> str:
    """What a reply says after it has taken its answer back, if it goes on to give another."""
    rest = _RETRACTION.split(reply)[-1]
    return rest if re.search(r"\d", rest) else reply


def _unless_retracted(stated: StatedNumber, rest: FinalAnswer, question: str) -> StatedNumber:
    """A value; or it and another, if the rest of the reply thinks again and arrives at that."""
    first = result_of(stated.text)
    thoughts = second_thoughts_on(first.lstrip("$€£"), rest.text)
    claims = _claims_among(sentences_of(thoughts))
    is_still_checking = rest.is_cut_off and not admits_an_error(thoughts)
    if not claims or is_still_checking:
        return stated
    second = result_of(_value_of_conclusion(claims[-1], question).text)
    return stated if _are_the_same(first, second) else StatedNumber.either(first, second)


def _are_the_same(first: str, second: str) -> bool:
    """Whether two values are one, as far as can be told without algebra."""
    one, other = (plain_number(_as_plain_fraction(result_of(each))) for each in (first, second))
    if one is None or other is None:
        return first == second
    return _same_number(one, other)


def _as_plain_fraction(value: str) -> str:
    return re.sub(r"^(-?)\\[dt]?frac\{(\d+)\}\{(\d+)\}$", r"\1\2/\3", value)


def _claims_among(sentences: list[str]) -> list[str]:
    """The sentences that have a number, and may be giving it as the answer."""
    claims: list[str] = []
    for sentence in sentences:
        is_remark = bool(claims) and _BESIDE_THE_POINT.search(sentence) is not None
        if not is_remark and not _GIVING_UP.search(sentence) and _values_in(sentence):
            claims.append(sentence)
    return claims


def _marked_value(mark: MarkedAnswer, question: str) -> StatedNumber | None:
    """The value in a mark; None if it has none."""
    if mark.is_exact:
        return _stated_in_words(mark.text) or _whole_value(mark, question)
    sentence = re.split(r"(?<=[.!?])\s", mark.text)[0]
    values = _bold_values(sentence) or _values_in(sentence)
    if not values:
        return _stated_in_words(sentence)
    if sentence[0].isalpha():  # as in "Answer: In 4 weeks, she earns $120"
        given = _numbers_in(question)
        values = [each for each in values[:_MOST_CANDIDATES] if not _repeats(each, given)] or values
    return _in_context(values[0], sentence, question)


def _whole_value(mark: MarkedAnswer, question: str) -> StatedNumber:
    """The value in a mark, such as a box, that has nothing else in it."""
    first, *others = re.split(", " if mark.is_several else " +or +", mark.text)
    if not all(_are_the_same(first, other) for other in others):
        return StatedNumber.either(first, *others)
    text = " ".join(tidied(first).split())
    hedges = (hedge_around(number, text, question) for number in re.findall(DIGITS, text)[-1:])
    return StatedNumber(first, is_ambiguous=any(hedges))


def _stated_in_words(text: str) -> StatedNumber | None:
    digits = number_in_words(text)
    return None if digits is None else StatedNumber(digits)


def _announces(sentence: str) -> bool:
    """Whether an opening sentence is an answer: a value in bold, or a value and nothing else."""
    is_bare = plain_number(sentence.strip(" .*")) is not None
    return is_bare or (bool(_bold_values(sentence)) and "=" not in sentence)


def _value_of_conclusion(sentence: str, question: str) -> StatedNumber:
    """The value that a concluding sentence gives as its answer.

    A value in bold wins. Otherwise it is the last that neither repeats the question nor only
    describes a circumstance.
    """
    clause = _main_clause(sentence, question)
    values = _values_in(clause)
    emphasised = _bold_values(clause)
    if emphasised:
        return _in_context(emphasised[-1], clause, question)
    # In "she pays 64 dollars for 16 glasses", the 16 only repeats the question.
    given = _numbers_in(question)
    last = values[-_MOST_CANDIDATES:]
    new = [each for each in last if not _repeats(each, given) or _is_result(each, clause)]
    central = [each for each in new if not re.search(_CIRCUMSTANCE + re.escape(each), clause)]
    chosen = (central or new or values[:1])[-1]
    return _in_context(chosen, clause, question)


def _main_clause(sentence: str, question: str) -> str:
    """The clause that holds a sentence's answer: after any ", so", and before trailing remarks."""
    before, _, consequence = sentence.rpartition(", so ")
    asks_for_percent = "percent" in question.lower()
    if asks_for_percent and "%" in before and "%" not in consequence:
        sentence = before
    elif _values_in(consequence):
        sentence = consequence
    head = _TRAILING_CLAUSE.split(sentence)[0]
    return head if _values_in(head) and "=" not in sentence else sentence


def _numbers_in(question: str) -> set[PlainNumber | None]:
    return {plain_number(value) for value in re.findall(DIGITS, question)}


def _repeats(value: str, given: set[PlainNumber | None]) -> bool:
    """Whether a value is only one of the question's numbers, or a time of day."""
    number = plain_number(value.rstrip("%"))
    return ":" in value or (number is not None and number in given)


def _is_result(value: str, sentence: str) -> bool:
    """Whether a sentence works a value out, so that the question has it only by chance."""
    after_equals = rf"(?:=|\bequals) ?{re.escape(value)}(?![\d,.]*\d)"
    return re.search(after_equals, _plain_text(sentence)) is not None


def _in_context(chosen: str, sentence: str, question: str) -> StatedNumber:
    """A sentence's value, which is ambiguous if the words around it hedge it or change it."""
    bare = tidied(without_maths_delimiters(sentence)).replace("**", "")
    hedge = hedge_around(tidied(chosen), " ".join(bare.split()), question)
    if hedge is not None:
        return StatedNumber(hedge, is_ambiguous=True)
    return _with_any_alternative(chosen, without_maths_delimiters(sentence), _values_in(sentence))


def _with_any_alternative(chosen: str, sentence: str, values: list[str]) -> StatedNumber:
    """`12 or 13` where a sentence ends by offering another value too; or else `12`."""
    text = _plain_text(sentence)
    for other in values[-_MOST_ALTERNATIVES:]:
        if _are_the_same(other, chosen):
            continue
        for first, second in ((chosen, other), (other, chosen)):
            either = re.escape(first) + _ALTERNATIVE.pattern + re.escape(second)
            # With a unit on the second alone. In "120 minutes or 2 hours", both are meant.
            one_unit = rf"{re.escape(first)},? or {re.escape(second)}(?: [^\W\d]+){{1,2}}"
            if re.search(rf"(?:{either}|{one_unit})\.?$", text):
                return StatedNumber.either(first, second)
    return StatedNumber(chosen)


def _bold_values(sentence: str) -> list[str]:
    """The first value in each bold span of a sentence."""
    return [values[0] for values in map(_values_in, bold_in(sentence)) if values]


def _values_in(sentence: str) -> list[str]:
    """The numbers and calculations of a sentence in order, apart from those that it denies."""
    values = []
    position = 0
    for maths in maths_in(sentence):
        values += _values_in_prose(sentence[position : maths.start()])
        if re.search(r"\d", maths[0]) and not _NEGATED.search(sentence[: maths.start()]):
            values.append(content_of(maths))
        position = maths.end()
    return values + _values_in_prose(sentence[position:])


def _values_in_prose(prose: str) -> list[str]:
    """The numbers and calculations in text outside LaTeX, apart from negated ones."""
    text = _plain_text(prose)
    values = []
    for calculation in _CALCULATION.finditer(text):
        before = text[max(0, calculation.start() - 20) : calculation.start()]
        if re.search(r"\d", calculation[0]) and not _NEGATED.search(before):
            values.append(_without_stray_brackets(calculation[0]))
    return values


def _plain_text(prose: str) -> str:
    """Prose without its emphasis, and without asides such as "(3 hours and 35 minutes)"."""
    return _ASIDE.sub("", tidied(prose).replace("**", "").replace("`", ""))


def _without_stray_brackets(calculation: str) -> str:
    """A calculation without brackets that belong to the sentence around it."""
    inside = calculation.removeprefix("(").removesuffix(")")
    return calculation if "(" in inside or ")" in inside else inside


def in_digits(reply: str) -> str:
    """A reply with its scales, signs and fractions written as the graders read them.

    >>> in_digits("negative 2½, or $1.5M")
    '-2 1/2, or $1500000'
    """

    def scaled(written: re.Match[str]) -> str:
        digits, scale = filter(None, written.groups())
        return str(Fraction(digits.replace(",", "")) * _SCALES[scale.strip()])

    def fraction(sign: re.Match[str]) -> str:
        return " " + unicodedata.normalize("NFKC", sign[0]).replace("\N{FRACTION SLASH}", "/")

    reply = _SCALED.sub(scaled, reply)
    reply = _VULGAR_FRACTION.sub(fraction, reply)
    reply = _AND_A_HALF.sub(r"\1.5\2", reply)
    reply = re.sub(r"(?<=\d)[~\N{WAVE DASH}](?=[1-9])", " to ", reply)
    reply = re.sub(r"\b[Nn]egative (?=\d)", "-", reply)
    reply = re.sub(r"(?:^|(?<=is )|(?<=[=:] ))[Mm]inus (?=\d)", "-", reply)
    return _BELOW_ZERO.sub(r"-\1\2", reply)


def number_in_words(text: str) -> str | None:
    """The digits for a short text whose one number is a word, as in "There are seven."."""
    words = re.findall(r"[a-z-]+", text.lower())
    numbers = [word for word in words if word in _SMALL_NUMBERS]
    is_simple = len(words) <= _MOST_WORDS and not _CHANGE_A_NUMBER.intersection(words)
    if len(numbers) == 1 and is_simple and not re.search(r"\d", text):
        return str(_SMALL_NUMBERS.index(numbers[0]))
    return None
