"""Replies in other languages, rewritten in the few English words and the digits that graders read.

Only what bears on the answer is rewritten: numbers, and the words that announce, deny, hedge or
conclude. So there is one set of rules for finding an answer, whatever the language. How each
language writes its numbers is taken from Unicode's CLDR, through Babel.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cache

from babel import Locale
from babel.numbers import NumberFormatError, get_decimal_symbol, get_group_symbol, parse_decimal

from thinkclock.tasks.graders.prose import maths_in, without_latex_text

ENGLISH = "en"

_SCRIPTS = {
    "ja": re.compile("[\u3040-\u30ff]"),
    "ko": re.compile("[\uac00-\ud7a3]"),
    "zh": re.compile("[\u4e00-\u9fff]"),
    "ru": re.compile("[\u0400-\u04ff]"),
}
_COMMON_WORDS = {
    ENGLISH: "the is are answer of and to so it what how many which that for with",
    "de": "der die das ist sind antwort und nicht ein eine wie viele lautet beträgt ergebnis sie "
    "kostet insgesamt mit für oder",
    "fr": "le les est sont réponse et des du une pas combien quel quelle résultat donc il elle "
    "coûte pour ou",
    "es": "el los las es son respuesta del una por cuántos cuántas cuánto cuál resultado cuesta "
    "tiene para con",
}
"""Words that tell the languages in Latin letters apart."""

_CJK = "\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7a3"
_BESIDE_CJK = re.compile(rf"(?<=[{_CJK}])(?=[!-~])(?![.,:*])|(?<=[0-9A-Za-z%])(?=[{_CJK}])")
_NARROW_FORMS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    {"。": ". ", "、": ", ", "\uff0c": ", ", "\uff1a": ": ", "\u3000": " ", "「": "", "」": ""}
)
"""Full-width digits, letters and punctuation, as ASCII has them."""

_ANSWER = "The answer is "
_START = r"(?:^|(?<=[.!?] ))[#* ]*"
_VALUE = r"(\d[\d.]*|\b[A-J]) ?\w{0,2}?"
_PHRASES = {
    "de": {
        r"\b(?:end)?antwort(?:\**| auf [^.:\n]{1,60}?) ?(?:ist\b|lautet\b|beträgt\b|:)": _ANSWER,
        r"\b(?:ergebnis|lösung) (?:ist|lautet)\b": _ANSWER,
        rf"{_START}(?:also|daher|somit|folglich|insgesamt)\b": "So",
        rf"{_START}(?:probe|überprüfung|kontrolle|hinweis)\b": "Check",
        r"\bist (?:richtig|korrekt)\b": "is correct",
        r"\bist (?:falsch|nicht richtig)\b": "is wrong",
        r"\b(?:nicht|keine?n?)\b": "not",
        r"\boder\b": "or",
        r"\bschritt(?= \d)": "Step",
    },
    "fr": {
        r"\bréponse(?: finale| correcte)?\** ?(?:est(?: donc)?(?: de)?\b|:)": _ANSWER,
        r"\brésultat(?: final)? est\b": _ANSWER,
        rf"{_START}(?:donc|ainsi|au total|par conséquent)\b": "So",
        rf"{_START}(?:vérification|vérifions|remarque)\b": "Check",
        r"\best (?:correcte?|juste)\b": "is correct",
        r"\best (?:fausse|faux|incorrecte?)\b": "is wrong",
        r"\b(?:non )?pas\b|\bet non\b": "not",
        r"\bou\b": "or",
        r"\bmoins(?= \d)": "minus",
        r"\bétape(?= \d)": "Step",
    },
    "es": {
        r"\brespuesta(?: final| correcta)?\** ?(?:es\b|:)": _ANSWER,
        r"\bresultado(?: final)? es\b": _ANSWER,
        rf"{_START}(?:por (?:lo )?tanto|así que|entonces|en total)\b": "So",
        rf"{_START}(?:comprobación|verificación|comprobemos|nota)\b": "Check",
        r"\bes correcta\b": "is correct",
        r"\bes (?:incorrecta|falsa)\b": "is wrong",
        r"\bno(?: es| son)?(?= (?:la )?\(?(?-i:[-\dA-J]))(?: la)?": "not",
        r"(?<= )[oóu](?= )": "or",
        r"\bmenos(?= \d)": "minus",
        r"\bopción\b": "option",
        r"\bpaso(?= \d)": "Step",
    },
    "ru": {
        r"\bответ\** ?(?::|[\u2014\u2013]|-(?= )|равен\b|(?=\d))": _ANSWER,
        rf"{_START}(?:итак|итого|таким образом|следовательно|значит)\b": "So",
        rf"{_START}(?:проверка|проверим|примечание)\b": "Check",
        r"\bне\b": "not",
        r"\bили\b": "or",
        r"\bминус(?= \d)": "minus",
        r"\bвариант\b": "option",
        r"\bшаг(?= \d)": "Step",
    },
    "zh": {
        r"(?:答案|结果|結果)\**(?:应该?|就)?[是为為]|答案?\**:|故选|应选": " " + _ANSWER,
        rf"{_START}(?:所以|因此|综上)": "So ",
        rf"{_START}(?:验证|检验|验算|注意)": "Check ",
        r"不是|不等于|而非": " not ",
        r"或者?|还是": " or ",
        r"(?:负|負|零下) ?(?=\d)": " -",
        r"选项": " option ",
        r"步骤(?= ?\d)": "Step",
    },
    "ja": {
        r"(?:答え?|正解|解答|回答)\**(?:は,?|:)": " " + _ANSWER,
        rf"{_START}(?:したがって|従って|よって|つまり)": "So ",
        rf"{_START}(?:検算|確認)": "Check ",
        rf"{_VALUE}(?:ではな[くい]|じゃな[くい]|ではありません)": r" not \1,",
        r"または|あるいは|(?<=[\dA-J] )か(?= [\dA-J])": " or ",
        r"マイナス ?(?=\d)": " -",
        r"選択肢": " option ",
        r"ステップ(?= ?\d)": "Step",
        r" ?(?:です|だ|である|になります)(?=\.|$)": "",
    },
    "ko": {
        r"(?:정답|답변|답)\**(?:은|:)": " " + _ANSWER,
        rf"{_START}(?:따라서|그러므로|결론적으로)": "So ",
        rf"{_START}(?:검산|확인|검증)": "Check ",
        rf"{_VALUE}[이가] (?:아니\w*|아닙니다)": r" not \1,",
        r"또는|혹은|아니면": " or ",
        r"(?:마이너스|영하) ?(?=\d)": " -",
        r" ?(?:입니다|이다)(?=\.|$)": "",
    },
}
"""For each language, patterns and the English that stands for them, in the order of their use."""
_SMALL_NUMBERS = {
    "de": "null eins zwei drei vier fünf sechs sieben acht neun zehn elf zwölf",
    "fr": "zéro un deux trois quatre cinq six sept huit neuf dix onze douze",
    "es": "cero uno dos tres cuatro cinco seis siete ocho nueve diez once doce",
    "ru": "ноль один два три четыре пять шесть семь восемь девять десять одиннадцать двенадцать",
}
_CYRILLIC_OPTION = re.compile(
    rf"(?:^|(?<={_ANSWER}))[ *(]*(?:option )?([\u0410-\u0414\u0421])\b(?! \w)"
)
_LATIN_OPTIONS = dict(
    zip("\u0410\u0411\u0412\u0413\u0414\u0421", ["A", "B", "B or C", "D", "E", "C"], strict=True)
)
"""The third letter of the alphabet looks like a Latin B, so it may mean either."""


def language_of(*texts: str) -> str:
    """The language of the first text that shows one, such as a reply or else its question.

    >>> language_of("3,5", "Wie viele Liter sind es?"), language_of("The answer is 北京.")
    ('de', 'en')
    """
    for text in texts:
        words = re.findall(r"[^\W\d]{2,}", text.lower())
        counts = {
            language: sum(map(set(common.split()).__contains__, words))
            for language, common in _COMMON_WORDS.items()
        }
        script = next((name for name, letters in _SCRIPTS.items() if letters.search(text)), None)
        if script is not None:
            counts[script] = sum(not word.isascii() for word in words) or 1
        language = max(counts, key=counts.__getitem__)
        if counts[language]:
            return language
    return ENGLISH


def with_english_phrases(text: str, language: str) -> str:
    """A text whose phrases that announce, deny or hedge an answer are in English.

    >>> with_english_phrases("答案是12或13。", "zh")
    'The answer is 12 or 13.'
    """
    if language == ENGLISH:
        return text
    text = _BESIDE_CJK.sub(" ", text.translate(_NARROW_FORMS))
    for pattern, english in _PHRASES[language].items():
        text = re.sub(pattern, english, text, flags=re.IGNORECASE | re.MULTILINE)
    text = re.sub(" {2,}", " ", text).strip()
    return _CYRILLIC_OPTION.sub(lambda letter: _LATIN_OPTIONS[letter[1]], text)


def readings_of(reply: str, question: str, *, of_number: bool) -> list[str]:
    """A reply as the graders read it; in two ways, if it has numbers such as 1.234 that allow both.

    Args:
        reply: The reply.
        question: What it answers, which shows the language of a reply that has no words.
        of_number: Whether the answer is one number. If not, a comma may well part two.

    >>> readings_of("Das sind 1.234,5 Euro.", "", of_number=True)
    ['Das sind 1234.5 Euro.']
    >>> readings_of("Die Antwort ist 2.5 mal 1.234", "", of_number=True)
    ['Die The answer is 2.5 mal 1234', 'Die The answer is 2.5 mal 1.234']
    """
    language = language_of(reply, question)
    if not of_number:
        return [with_english_phrases(reply, language)]
    reply = _with_plain_separators(without_latex_text(reply).translate(_NARROW_FORMS))
    readings = []
    for text in _with_numbers_read(reply, language):
        text = _with_scales_read(text, language, question)
        text = with_english_phrases(text, language)
        readings.append(_with_announced_words_read(text, language))
    return list(dict.fromkeys(readings))


_SEPARATED = re.compile(r"(?<![\d.,])\d{1,99}(?:[.,]\d{1,99}){1,34}(?![.,]?\d)")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])(?<!\d )[1-9]\d{0,2}(?: \d{3})+(?![\d/])")


def _with_plain_separators(text: str) -> str:
    """A text whose numbers have only points and commas in them, and no LaTeX or spaces."""
    text = re.sub(r"(?<=\d)\{([.,])\}|(?<=\d)(,)\\!", r"\1\2", text)
    text = re.sub(r"(?<=\d)(?:\\[,; ]|[\u2009\u202f\u00a0'\u2019])(?=\d{3}(?!\d))", "", text)
    return _SPACED_THOUSANDS.sub(lambda number: number[0].replace(" ", ""), text)


def _with_numbers_read(text: str, language: str) -> Iterator[str]:
    """A text with every number as Python writes it: by its language, and then by the other way.

    Most numbers can be read in one way only. 1.234 and 1,234 go by the language, unless the reply
    gives a reason for doubt. Models often keep to English habits, above all in LaTeX.
    """
    values = {written: _by_point_and_by_comma(written) for written in _SEPARATED.findall(text)}
    has_decimal_point = any(point and not comma for point, comma in values.values())
    has_decimal_comma = any(comma and not point for point, comma in values.values())
    writes_comma = get_decimal_symbol(language) == ","
    in_latex = "".join(maths[0] for maths in maths_in(text)) + text.partition("\\boxed")[2]

    def is_doubtful(written: str) -> bool:
        if not writes_comma:
            return False  # and "3,5" is as often a pair as a sign of another habit
        if has_decimal_point or has_decimal_comma:
            return has_decimal_point
        if language == "es":
            return True  # Mexico writes a point where Spain writes a comma
        return "." in written and (get_group_symbol(language) != "." or written in in_latex)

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


@cache
def _scales_of(language: str) -> dict[str, int]:
    """A language's words for a thousand, a million and so on, with their values."""
    scales = {}
    for length in ("long", "short"):
        for patterns in Locale(language).compact_decimal_formats[length].values():
            for value, pattern in patterns.items():
                digits, *words = pattern.pattern.replace("'.'", "").split()
                if digits == "0" and words:
                    scales[" ".join(words)] = int(value)
    return scales


def _with_scales_read(text: str, language: str, question: str) -> str:
    """A text with numbers such as "1.5 Millionen" or 3万5000 in digits alone."""
    if language in ("zh", "ja", "ko"):
        is_asked_in_myriads = re.search("(?:多少|几|何|몇 ?)[万萬亿億만억]", question)
        return text if is_asked_in_myriads else _with_cjk_numerals_read(text)
    scales = _scales_of(language)
    words = "|".join(sorted(scales, key=len, reverse=True))

    def scaled(written: re.Match[str]) -> str:
        word = written[2]
        # A question may ask "in millions".
        is_asked_for = re.search(rf"\b(?:in|en|of|de|many|viele|в|сколько) {word[:6]}", question)
        if is_asked_for and len(word) > 1:
            return written[0]
        return f"{(Decimal(written[1]) * scales[word]).normalize():f}"

    return re.sub(rf"(?<![\d.,])(\d{{1,15}}(?:\.\d{{1,15}})?)\s{{1,3}}({words})\b", scaled, text)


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
_IN_DIGITS = r"\d{1,15}(?:\.\d{1,9})?"
_IN_HANZI = "[零\u3007一二两三四五六七八九十百千万萬亿億]{1,30}"
_CJK_NUMBER = re.compile(
    rf"(?<![\d.])(?:{_IN_DIGITS} ?(?:{_UNIT}){{1,2}} ?){{1,6}}(?:零?\d{{1,4}}(?![\d.]))?"
    # In prose these characters are mostly parts of words, such as 一共.
    rf"|(?:^|(?<=[是为為は{{负负之の])|(?<=: )){_IN_HANZI}(?![共般样定些起下致])"
)


def _with_cjk_numerals_read(text: str) -> str:
    """A text with its numerals, fractions and percentages in digits.

    >>> _with_cjk_numerals_read("答案是三百零五, 1억 2천만, 百分之25, 3分の2")
    '答案是305, 120000000, 25%, 2/3'
    """
    text = re.sub(rf"百分之({_IN_DIGITS}|{_IN_HANZI})", lambda each: f"{_value_of(each[1])}%", text)
    text = _CJK_NUMBER.sub(lambda number: _value_of(number[0]), text)
    return re.sub(r"(\d{1,15}) ?(?:分之|分の|분의) ?(\d{1,15})", r"\2/\1", text)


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


def _with_announced_words_read(text: str, language: str) -> str:
    """A text in which a small number that is spelt out as the whole answer is in digits."""
    words = _SMALL_NUMBERS.get(language, "").split()
    found = re.search(rf"(?:^|{_ANSWER})\**(\w+)\**\.?$", text)
    if found is None or found[1].lower() not in words:
        return text
    return _ANSWER + str(words.index(found[1].lower()))
