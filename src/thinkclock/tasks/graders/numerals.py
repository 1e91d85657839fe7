"""Numbers as each language writes them, rewritten in plain digits.

Separators and the words for a million and so on are taken from Unicode's CLDR, through Babel.
"""

# ruff: noqa: RUF001, RUF003

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cache

from babel import Locale
from babel.numbers import NumberFormatError, get_decimal_symbol, get_group_symbol, parse_decimal

from thinkclock.tasks.graders.prose import maths_in

ENGLISH = "en"
DIGITS = (
    r"(?:(?:\d{1,3}(?:,\d{3}(?!\d)){1,33}|\d{1,99})(?:\.\d{1,99})?|\.\d{1,99})"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?"
)
"""A number as English prose writes it: 1,234.5, .5 or 1e-10."""

_SEPARATED = re.compile(r"(?<![\d.,])\d{1,99}(?:[.,]\d{1,99}){1,34}(?![.,]?\d)")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])(?<!\d )[1-9]\d{0,2}(?: \d{3})+(?![\d/])")
_MANTISSA = re.compile(r"(?<!\d)(\d[.,]\d{3}) ?(?:\\times|\\cdot|[×·]) ?10[\^⁻⁰¹²³⁴-⁹]")
_FULL_WIDTH_THOUSANDS = re.compile(
    # Between two sums, as in "4×25=100，100+3=103", the comma only ends a clause.
    r"(?<![\d.=+*/×÷-])(?<!= )\d{1,3}(?:，\d{3}){1,33}(?!\d| ?[-+*/×÷=])"
)


def without_spaced_thousands(text: str) -> str:
    r"""A text in which 12 400 and 12\,400 are 12400."""
    text = re.sub(r"(?<=\d)(?:\\[,; ]|[\u2009\u202f\u00a0'\u2019])(?=\d{3}(?!\d))", "", text)
    return _SPACED_THOUSANDS.sub(lambda number: number[0].replace(" ", ""), text)


def with_plain_separators(text: str) -> str:
    """A text whose numbers have only ASCII points and commas in them, and no LaTeX or spaces."""
    text = re.sub(r"(?<=\d)\{([.,])\}|(?<=\d)(,)\\!", r"\1\2", text)
    text = _FULL_WIDTH_THOUSANDS.sub(lambda number: number[0].replace("，", ","), text)
    return without_spaced_thousands(text)


def with_separators_read(text: str, language: str, *, is_language_sure: bool) -> Iterator[str]:
    """A text with every number as Python writes it: by its language, and then by the other way.

    Most numbers can be read in one way only. 1.234 and 1,234 go by the language, unless the reply
    gives a reason for doubt. Models often keep to English habits, above all in LaTeX.
    """
    values = {written: _by_point_and_by_comma(written) for written in _SEPARATED.findall(text)}
    has_decimal_point = any(point and not comma for point, comma in values.values())
    has_decimal_comma = any(comma and not point for point, comma in values.values())
    mantissas = _MANTISSA.findall(text)
    writes_comma = get_decimal_symbol(language) == ","
    in_latex = "".join(maths[0] for maths in maths_in(text)) + text.partition("\\boxed")[2]

    def is_doubtful(written: str) -> bool:
        if not writes_comma:
            return False  # and "3,5" is as often a pair as a sign of another habit
        if has_decimal_point or has_decimal_comma:
            return has_decimal_point
        if written in mantissas:
            return "." in written  # a mantissa has no thousands
        if language == "es":
            return True  # Mexico writes a point where Spain writes a comma
        if not is_language_sure or written in in_latex:
            return True
        if "," in written:
            return written.endswith("0")  # one and a half is seldom written 1,500
        return get_group_symbol(language) != "."

    def read(written: str, *, doubts: bool) -> str:
        point, comma = values[written]
        if not point or not comma:
            return point or comma or written
        if writes_comma and written.endswith("000"):
            return re.sub("[.,]", "", written)  # nobody writes 70 to three places
        return comma if writes_comma and not (doubts and is_doubtful(written)) else point

    yield _SEPARATED.sub(lambda number: read(number[0], doubts=False), text)
    yield _SEPARATED.sub(lambda number: read(number[0], doubts=True), text)


def _by_point_and_by_comma(written: str) -> tuple[str | None, str | None]:
    """A number's value with a decimal point, and with a decimal comma; None if it has no such.

    >>> _by_point_and_by_comma("1,234"), _by_point_and_by_comma("3,5")
    (('1234', '1.234'), (None, '3.5'))
    """

    def value_in(locale: str) -> str | None:
        try:
            return f"{parse_decimal(written, locale, strict=True):f}"
        except (NumberFormatError, ArithmeticError):
            return None

    is_usual = re.fullmatch(r"\d+\.\d+", written)  # Babel takes long to say so
    if is_usual and written[-4:-3] != ".":
        return written, None
    return written if is_usual else value_in(ENGLISH) or value_in("en_IN"), value_in("de")


def _in_any_case(word: str) -> set[str]:
    """A scale's spellings. Only case tells the shortest from units: M is a million, m a metre."""
    return {word} if len(word) <= 2 else {word, word.lower(), word.title(), word.upper()}


@cache
def _scales_of(language: str) -> dict[str, int]:
    """A language's words for a thousand, a million and so on, with their values."""
    scales: dict[str, int] = {}
    for length in ("long", "short"):
        for patterns in Locale(language).compact_decimal_formats[length].values():
            for value, pattern in patterns.items():
                digits, *words = pattern.pattern.replace("'.'", "").split()
                if digits == "0" and words:
                    scales |= dict.fromkeys(_in_any_case(" ".join(words)), int(value))
    return scales


_IN_DIGITS = r"\d{1,15}(?:\.\d{1,15})?"
_ASKS_IN = r"\b(?:in|en|many|number of|viele|combien de|cuánt[oa]s|в|сколько) "
"""What stands before the scale in "how many millions" or "in thousands"."""


def with_scales_read(text: str, language: str, question: str) -> str:
    """A text with numbers such as "1.5 Millionen" or 3万5000 in digits alone.

    >>> with_scales_read("2 millones 500 mil", "es", "")
    '2500000'
    """
    if language in ("zh", "ja", "ko"):
        is_asked_in_myriads = re.search("(?:多少|几|何|몇 ?)[万萬亿億만억]", question)
        return text if is_asked_in_myriads else _with_cjk_numerals_read(text)
    scales = _scales_of(language)
    words = sorted(scales, key=len, reverse=True)
    term = rf"({_IN_DIGITS})\s{{1,3}}({'|'.join(words)})\b"

    def scaled(number: re.Match[str]) -> str:
        terms = [(Decimal(count), word) for count, word in re.findall(term, number[0])]
        first_word = terms[0][1]
        if len(first_word) > 1 and re.search(_ASKS_IN + first_word[:6], question, re.IGNORECASE):
            return number[0]
        total = sum((count * scales[word] for count, word in terms), Decimal(number["rest"] or 0))
        return f"{total.normalize():f}"

    rest = r"(?: (?P<rest>\d{3}|\d{6})(?![.,]?\d))?"
    return re.sub(rf"(?<![\d.,]){term}(?: {term}){{0,3}}{rest}", scaled, text)


_CJK_DIGITS = str.maketrans("零\u3007一二两三四五六七八九", "001223456789")
_CJK_UNITS = {
    **dict.fromkeys("十십", 10),
    **dict.fromkeys("百백", 100),
    **dict.fromkeys("千천", 1000),
    **dict.fromkeys("万萬만", 10**4),
    **dict.fromkeys("亿億억", 10**8),
    **dict.fromkeys("兆조", 10**12),
}
_UNIT = rf"[{''.join(_CJK_UNITS)}](?![克米瓦卡帕큼각])"  # not the kilo- of 千克, and the like
_HANZI_DIGIT = "零\u3007一二两三四五六七八九"
_HANZI = _HANZI_DIGIT + "十百千万萬亿億"
_IN_HANZI = f"[{_HANZI}]{{1,30}}(?![{_HANZI}])"
_NUMERAL = rf"(?<![\d.{_HANZI}])(?:{_IN_DIGITS}|{_IN_HANZI})"
_WITH_MYRIADS = re.compile(
    rf"(?<![\d.])(?:{_IN_DIGITS} ?(?:{_UNIT}){{1,2}} ?){{1,6}}(?:零?\d{{1,4}}(?!\.?\d))?"
)
_CJK_FRACTION = re.compile(rf"(?:({_NUMERAL})又)?({_NUMERAL}) ?(?:分之|分の|분의) ?({_NUMERAL})")

# In prose these characters are mostly parts of words, such as 一共 and 十分. So they are read only
# where a value is due, and where no more than a unit follows them. 一 is also the article "a".
_WHERE_A_VALUE_IS_DUE = r"(?:^|(?<=[是为為は{*负負或到至])|(?<=: |分之))"
_END_OF_A_VALUE = r"(?:です)?(?:[\W或到至]|$)"
_UNIT_AFTER_ONE = "(?:[个個つ人元円次天年倍米本只岁]|个?小时|分钟|公里)"
_HANZI_VALUE = re.compile(
    rf"{_WHERE_A_VALUE_IS_DUE}(?:一(?=个半|{_UNIT_AFTER_ONE}?{_END_OF_A_VALUE})"
    rf"|(?!一(?![{_HANZI}])|十分(?!钟)\w){_IN_HANZI}"
    rf"(?=个半|[^\W\d点{_HANZI}]{{0,4}}{_END_OF_A_VALUE}))"
)
_WITH_A_POINT = re.compile(
    rf"((?<![\d.])\d{{1,15}}|{_WHERE_A_VALUE_IS_DUE}{_IN_HANZI})[点點]"
    rf"(?:(?P<minutes>半|(?:\d\d?|{_IN_HANZI})分)|(?P<decimals>[\d{_HANZI_DIGIT}]{{1,15}}))"
)


def _with_cjk_numerals_read(text: str) -> str:
    """A text with its numerals, fractions and percentages in digits.

    >>> _with_cjk_numerals_read("答案是三百零五, 1억 2천만, 百分之25, 3分の2, 3点5")
    '答案是305, 120000000, 25%, 2/3, 3.5'
    """

    def fraction(parts: re.Match[str]) -> str:
        whole = f"{_value_of(parts[1])} " if parts[1] else ""
        if parts[2] == "百":
            return f"{whole}{_value_of(parts[3])}%"
        return f"{whole}{_value_of(parts[3])}/{_value_of(parts[2])}"

    text = _CJK_FRACTION.sub(fraction, _WITH_A_POINT.sub(_decimal_or_time, text))
    for numeral in (_WITH_MYRIADS, _HANZI_VALUE):
        text = numeral.sub(lambda number: _value_of(number[0]), text)
    return text


def _decimal_or_time(number: re.Match[str]) -> str:
    """The digits for a numeral with 点, which is both the decimal point and "o'clock"."""
    whole = _value_of(number[1])
    if number["decimals"]:
        return f"{whole}.{number['decimals'].translate(_CJK_DIGITS)}"
    minutes = "30" if number["minutes"] == "半" else _value_of(number["minutes"].removesuffix("分"))
    return f"{whole}:{minutes:0>2}"


def _value_of(numeral: str) -> str:
    """A numeral's digits. Tens, hundreds and thousands add up, and a myriad multiplies them all."""
    total = section = Decimal(0)
    parts = re.findall(r"([\d.]*) ?([^\d. ]?)", numeral.translate(_CJK_DIGITS))
    last_unit = 1
    for digits, unit in parts:
        count, size = Decimal(digits or 0), _CJK_UNITS.get(unit, 1)
        if not unit and len(digits) == 1 and not re.search("[\\d零]", numeral):
            size = last_unit // 10 or 1  # 三百五 is 350
        if size < 10**4:
            section += (count if digits or not unit else 1) * size
        elif size > last_unit and not section and not digits:
            total *= size  # as in 万亿
        else:
            total += (section + count) * size
            section = Decimal(0)
        last_unit = size
    return f"{(total + section).normalize():f}"
