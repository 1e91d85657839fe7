"""Replies in other languages, rewritten in the few English words and the digits that graders read.

Only what bears on the answer is rewritten: numbers, and the words that announce, deny, hedge or
conclude. So there is one set of rules for finding an answer, whatever the language.
"""

import re

from thinkclock.tasks.graders.numerals import (
    ENGLISH,
    with_plain_separators,
    with_scales_read,
    with_separators_read,
)
from thinkclock.tasks.graders.prose import without_latex_text

_SCRIPTS = {
    "ja": re.compile("[\u3040-\u30ff]"),
    "ko": re.compile("[\uac00-\ud7a3]"),
    "zh": re.compile("[\u4e00-\u9fff]"),
    "ru": re.compile("[\u0400-\u04ff]"),
}
_COMMON_WORDS = {
    ENGLISH: "the is are answer of and to so it what how many which that for with",
    "de": "der das ist sind antwort und nicht ein eine wie viele lautet beträgt ergebnis sie "
    "kostet kosten insgesamt für oder richtig falsch zwischen",
    "fr": "le les est sont réponse et des du une pas combien quel quelle résultat donc il elle "
    "coûte ou",
    "es": "el los las es respuesta del una por cuántos cuántas cuánto cuál resultado cuesta "
    "tiene para",
}
"""Words that tell the languages in Latin letters apart. None may be English too, as "die" is."""
_ONLY_LOOKS_FOREIGN = re.compile(r"\b(?:El|L[aeo]s?|De[ls]|Du) (?=[A-Z])|\b[Ee]st\.|\b[A-Z]{2,3}\b")
"""Names and abbreviations in English: Los Angeles, est., EST."""

_CJK = "\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7a3"
_BESIDE_CJK = re.compile(rf"(?<=[{_CJK}])(?=[!-~])(?![.,:*])|(?<=[0-9A-Za-z%])(?=[{_CJK}])")
_NARROW_FORMS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    {"。": ". ", "、": ", ", "\uff0c": ", ", "\uff1a": ": ", "\u3000": " ", "「": "", "」": ""}
)
"""Full-width digits, letters and punctuation, as ASCII has them."""

_ANSWER = "The answer is "
_START = r"(?:^|(?<=[.!?] ))[#* ]*"
_VALUE = r"(\d[\d.]*|\b[A-J]) ?\w{0,2}?"
_NUMBER = r"(?<![\d.])(-?\d{1,30}(?:\.\d{1,30})?)"
_AFTER_A_VALUE = r"(?<=(?-i:[\dA-J)*$]) )"
_BEFORE_A_VALUE = r"(?= (?-i:[\dA-J(*$]))"
_RANGE = r"between \1 and \2"
_PHRASES = {
    "de": {
        r"\b(?:end)?antwort(?:\**| auf [^.:\n]{1,60}?) ?(?:ist\b|lautet\b|beträgt\b|:)": _ANSWER,
        r"\b(?:ergebnis|lösung) (?:ist|lautet)\b": _ANSWER,
        rf"{_START}(?:also|daher|somit|folglich|insgesamt)\b": "So",
        rf"{_START}(?:probe|überprüfung|kontrolle|hinweis)\b": "Check",
        rf"{_START}(?:richtig|korrekt) ist\b": _ANSWER,
        rf"{_START}(?:moment|warte|halt|entschuldigung)(?=[,.:!]| mal)": "Wait",
        r"\bantwort(?= (?-i:[A-J])\b)": "option",
        r"\bist (?:richtig|korrekt)\b": "is correct",
        r"\bist (?:falsch|nicht richtig)\b|\bfalsch ist\b|\bstimmt nicht\b": "is wrong",
        r"\bsind falsch\b|\bfalsch sind\b": "are wrong",
        r"\b(?:nicht(?: gleich)?|keine?n?)\b": "not",
        r"\boder\b|\bbzw\.": "or",
        r"\bund\b": "and",
        r"\bzwischen\b": "between",
        rf"{_NUMBER} bis {_NUMBER}": _RANGE,
        r"\b(?:mehr|größer) als\b": "more than",
        r"\b(?:weniger|kleiner) als\b": "less than",
        r"\bmindestens\b": "at least",
        r"\bhöchstens\b": "at most",
        r"\b(?:quadrat)?wurzel (?:aus|von)\b": "root of",
        r"(?<=\d )hoch(?= \d)": "to the power of",
        r"(?<=\d )stunden?\b": "hours",
        r"(?<=\d )dutzend\b": "dozen",
        r"\bschritt(?= \d)": "Step",
    },
    "fr": {
        r"\bréponse(?: finale| correcte)?\** ?(?:est(?: donc)?(?: de)?\b|:)": _ANSWER,
        r"\brésultat(?: final)? est\b": _ANSWER,
        rf"{_START}(?:donc|ainsi|au total|par conséquent)\b": "So",
        rf"{_START}(?:vérification|vérifions|remarque)\b": "Check",
        r"\best (?:correcte?|juste)\b": "is correct",
        r"\best (?:fausse|faux|incorrecte?)\b": "is wrong",
        rf"{_START}(?:attendez|attends|pardon|en fait)(?=[,.:!])": "Wait",
        r"\bc['’]est\b": "it is",
        r"\b(?:non )?pas\b(?: égale? à)?|\bet non\b": "not",
        r"\b(?:ou|voire)\b": "or",
        r"\bet demie?\b": "and a half",
        r"\bet\b": "and",
        r"\bentre\b": "between",
        rf"\bde {_NUMBER} à {_NUMBER}": r"from \1 to \2",
        rf"{_NUMBER} à {_NUMBER}": r"\1 to \2",
        r"\b(?:plus de|supérieure? à)(?= \d)": "more than",
        r"\b(?:moins de|inférieure? à)(?= \d)": "less than",
        r"\bau moins\b": "at least",
        r"\bau plus\b": "at most",
        r"\bracine (?:carrée )?de\b": "root of",
        r"(?<=\d )(?:à la )?puissance(?= \d)": "to the power of",
        r"(?<=\d )heures?\b": "hours",
        r"(?<=\d )douzaines?\b": "dozen",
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
        rf"{_START}(?:espera|perdón|un momento)(?=[,.:!])": "Wait",
        r"\bno(?: es| son)?(?: igual a)?(?= (?:la )?\(?(?-i:[-\dA-J]))(?: la)?": "not",
        r"(?<= )[oóu](?= )": "or",
        r"\by medi[ao]\b": "and a half",
        rf"{_AFTER_A_VALUE}y{_BEFORE_A_VALUE}|(?<=horas )y\b": "and",
        r"\bentre(?= [\d.]+ and)": "between",  # it also means "divided by"
        rf"\bde {_NUMBER} a {_NUMBER}": r"from \1 to \2",
        rf"{_NUMBER} a {_NUMBER}": r"\1 to \2",
        r"\b(?:más de|mayor que)(?= \d)": "more than",
        r"\b(?:menos de|menor que)(?= \d)": "less than",
        r"\b(?:al|por lo) menos\b": "at least",
        r"\bcomo máximo\b": "at most",
        r"\braíz (?:cuadrada )?de\b": "root of",
        r"(?<=\d )elevado a(?: la)?(?= \d)": "to the power of",
        r"(?<=\d )horas?\b": "hours",
        r"(?<=\d )docenas?\b": "dozen",
        r"\bmenos(?= \d)": "minus",
        r"\b(?:la )?opción\b": "option",
        r"\bpaso(?= \d)": "Step",
    },
    "ru": {
        r"\bответ\** ?(?::|[\u2014\u2013]|-(?= )|равен\b|(?=\d))": _ANSWER,
        rf"{_START}(?:итак|итого|таким образом|следовательно|значит)\b": "So",
        rf"{_START}(?:проверка|проверим|примечание)\b": "Check",
        rf"{_START}(?:стоп|подождите|извините|ой)(?=[,.:!])": "Wait",
        r"\bне (?:менее|меньше)\b": "at least",
        r"\bне (?:более|больше)\b": "at most",
        r"(?<!\d )\b(?:более|больше)(?= \d)": "more than",
        r"(?<!\d )\b(?:менее|меньше)(?= \d)": "less than",
        rf"\b(?:от|между) {_NUMBER} (?:до|и) {_NUMBER}": _RANGE,
        r"\bс половиной\b": "and a half",
        r"\bи\b": "and",
        r"\bкорень из\b": "root of",
        r"(?<=\d )в степени\b": "to the power of",
        r"(?<=\d )(?:ч\b\.?(?= \d)|час(?:а|ов)?\b)": "hours",
        r"(?<=\d )мин(?:ут[аы]?)?\b": "minutes",
        r"\bне\b(?: рав(?:ен|н[оа]))?": "not",
        r"\bили\b": "or",
        r"\bминус(?= \d)": "minus",
        r"\bвариант\b": "option",
        r"\bшаг(?= \d)": "Step",
    },
    "zh": {
        r"(?:答案|结果|結果)\**(?:应该?|就)?[是为為]|答案?\**:|故选|应选": " " + _ANSWER,
        rf"{_START}(?:所以|因此|综上)": "So ",
        rf"{_START}(?:验证|检验|验算|注意)": "Check ",
        rf"{_START}(?:等等|等一下|不对|抱歉)(?=[,.:!])": "Wait",
        r"不[是为為]|不等于|而非": " not ",
        rf"{_AFTER_A_VALUE}[和与及]{_BEFORE_A_VALUE}": "and",
        rf"(?<!从 ){_NUMBER} [到至] {_NUMBER}": _RANGE,
        r"(?:至少|不少于|不小于)(?= \d)": " at least",
        r"(?:至多|最多|不超过|不大于)(?= \d)": " at most",
        r"(?:大于|多于|超过)(?= \d)": " more than",
        r"(?:小于|少于|不到)(?= \d)": " less than",
        rf"{_NUMBER} 多(?![少了出 ])": r"more than \1 ",
        r"根号": " root of ",
        r"(?<![\d.])(\d) 成(?=[.,]|$)": r"\g<1>0%",
        r"(?<=\d )的 ?(\w{1,3}) ?次[方幂]": r"to the power of \1 ",
        r"(?<=\d )的平方": "squared ",
        r"(?<=\d )(?:个|小时|分钟?|[年岁天倍斤米])半(?![圆径])": "and a half ",
        r"(?<=\d )个?小时零?(?= \d+ 分)": "hours",
        r"(?<=hours )(\d+) 分钟?": r"\1 minutes ",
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
        rf"{_START}(?:待って(?:ください)?|すみません|いや|訂正(?:します)?)(?=[,.:!])": "Wait",
        rf"{_AFTER_A_VALUE}と{_BEFORE_A_VALUE}": "and",
        rf"{_NUMBER} から {_NUMBER}(?= ?\w?(?:まで|の間|です|\.))": _RANGE,
        rf"{_NUMBER} \w?未満": r"less than \1 ",
        rf"{_NUMBER} \w?以上": r"at least \1 ",
        rf"{_NUMBER} \w?以下": r"at most \1 ",
        r"ルート(?= \d)": " root of",
        r"(?<=\d )の (\d+) 乗": r"to the power of \1 ",
        r"(?<=\d )(?:時間|[かヶ]月|[年歳日倍個分])半": "and a half ",
        r"(?<=\d )時間(?= \d+ 分)": "hours",
        r"(?<=hours )(\d+) 分": r"\1 minutes ",
        r"(?<![\d.])(\d) 割(?=です|\.|$)": r"\g<1>0%",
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
        r"\b(?:잠깐(?:만요?)?|잠시만요|죄송합니다)(?=[,.:!])": "Wait",
        rf"{_AFTER_A_VALUE}[와과]{_BEFORE_A_VALUE}": "and",
        rf"{_NUMBER} (?:\w )?미만": r"less than \1 ",
        rf"{_NUMBER} (?:\w )?이상": r"at least \1 ",
        rf"{_NUMBER} (?:\w )?이하": r"at most \1 ",
        r"루트(?= \d)": " root of",
        r"(?<=\d )(?:시간|개월|[년배개]) ?반": "and a half ",
        r"(?<=\d )시간(?= \d+ 분)": "hours",
        r"(?<=hours )(\d+) 분": r"\1 minutes ",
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
    return next(filter(None, map(_language_shown_by, texts)), ENGLISH)


def _language_shown_by(text: str) -> str | None:
    """The language that most of a text's telling words are in; None if it has no such words."""
    words = re.findall(r"[^\W\d]{2,}", _ONLY_LOOKS_FOREIGN.sub(" ", text).lower())
    counts = {
        language: sum(map(set(common.split()).__contains__, words))
        for language, common in _COMMON_WORDS.items()
    }
    script = next((name for name, letters in _SCRIPTS.items() if letters.search(text)), None)
    if script is not None:
        counts[script] = sum(not word.isascii() for word in words) or 1
    language = max(counts, key=counts.__getitem__)
    return language if counts[language] else None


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
    # A reply in another language than its question's may keep to the question's separators.
    is_language_sure = language == ENGLISH or language == language_of(question, reply)
    reply = with_plain_separators(without_latex_text(reply)).translate(_NARROW_FORMS)
    readings = []
    for text in with_separators_read(reply, language, is_language_sure=is_language_sure):
        text = with_scales_read(text, language, question)
        text = with_english_phrases(text, language)
        readings.append(_with_announced_words_read(text, language))
    return list(dict.fromkeys(readings))


def _with_announced_words_read(text: str, language: str) -> str:
    """A text in which a small number that is spelt out as the whole answer is in digits."""
    words = _SMALL_NUMBERS.get(language, "").split()
    found = re.search(rf"(?:^|{_ANSWER})\**(\w+)\**\.?$", text)
    if found is None or found[1].lower() not in words:
        return text
    return _ANSWER + str(words.index(found[1].lower()))
