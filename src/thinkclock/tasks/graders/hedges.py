"""Phrases in which a number is not the answer by itself: "12 to 13", "at least 12", "2 dozen".

The patterns are in English, which `languages` has rewritten other replies in.
"""

import re

from thinkclock.tasks.graders.numerals import DIGITS
from thinkclock.tasks.graders.prose import mentions

_NUMBER = rf"(?<![\w.])-?[$€£]?{DIGITS}(?:/\d{{1,9}})?%?(?![.,]?\d)"
_AFTER_IS = r"(?:^|(?<=\bis )|(?<=\bare )|(?<=\babout )|(?<=\btakes ))"
_LARGER_UNIT = r"(?:h|hrs?|hours?|min|minutes?|years?|weeks?|days?|feet|foot|ft|lbs?|pounds?)"
_SMALLER_UNIT = r"(?:min\w*|s|sec\w*|months?|days?|hours?|inch\w*|oz|ounces?)\b"


def _any_of(*phrases: str) -> re.Pattern[str]:
    return re.compile("|".join(phrases), re.IGNORECASE)


_SEVERAL_VALUES = _any_of(
    rf"\bbetween {_NUMBER} and {_NUMBER}",
    rf"{_AFTER_IS}(?:from )?{_NUMBER}(?: to |\N{{EN DASH}}){_NUMBER}",
    # "0.5 (or 50%)" only says the same again, so it takes a condition or a doubt to make a hedge.
    rf"{_NUMBER}(?: [a-z]+)?,? \(?or {_NUMBER}(?: [a-z]+)?,? (?:if|depending|when)\b",
    rf"{_NUMBER}(?: [a-z]+)? \(or (?:maybe|perhaps|possibly) {_NUMBER}",
    r"(?<![\w./])\d{1,99} \(or \d{1,99}\)",
    rf"(?:±|\\pm) ?{_NUMBER}",
)
_PART_OF_A_VALUE = _any_of(
    rf"{_NUMBER} ?{_LARGER_UNIT},?(?: and)? 0?[1-9]\d?(?: ?{_SMALLER_UNIT}|\.?$)",
    rf"{_NUMBER} and a half\b",
    rf"\broot of {_NUMBER}",
    rf"{_NUMBER}(?: x 10| . 10)? to the power of (?:{_NUMBER})?",
    rf"{_NUMBER}(?: (?:squared|cubed|factorial)\b| ?‰)",
)
_LIST = _any_of(rf"^{_NUMBER}(?:(?:[,;]|,? and) {_NUMBER}){{1,50}}\.?$")
_BOUND = _any_of(
    rf"\b(?:more|greater|larger|less|fewer|smaller) than {_NUMBER}",
    rf"{_AFTER_IS}at (?:least|most) {_NUMBER}",
)
_ASKS_FOR_A_BOUND = re.compile(
    r"\b(?:least|most|fewest|smallest|largest|greatest|need|requir|must|m[ií]nim|m[aá]xim"
    r"|mindest|höchst|au moins|al menos|наим|наиб|миним|максим)|最(?![终終后後])|至少|최[소대]",
    re.IGNORECASE,
)
_DOZENS = _any_of(rf"{_NUMBER} dozen")
_ASKS_FOR_DOZENS = _any_of(r"\b(?:many|in|of|viele|de|cuántas) (?:doz|dutz|douz|docen)")


def hedge_around(value: str, sentence: str, question: str) -> str | None:
    """The phrase that keeps a value from being a sentence's answer, if it stands only in such.

    >>> hedge_around("3", "It takes 3 hours 25 minutes.", "How long?")
    '3 hours 25 minutes'
    >>> hedge_around("12", "at least 12", "What is the smallest number of buses?") is None
    True
    """
    patterns = [_SEVERAL_VALUES, _PART_OF_A_VALUE, _LIST]
    if not _ASKS_FOR_A_BOUND.search(question):
        patterns.append(_BOUND)
    if not _ASKS_FOR_DOZENS.search(question):
        patterns.append(_DOZENS)
    for pattern in patterns:
        for phrase in pattern.finditer(sentence):
            if mentions(phrase[0], value) and not mentions(pattern.sub(" ", sentence), value):
                return phrase[0].strip(" .")
    return None
