"""Parsing of formatted numbers. Signs, units and separators are removed, and pandas converts the digits."""

import re

import pandas as pd

_CURRENCY = "[A-Z]{0,2}[$¢-¥₠-⃀]"
_CURRENCY_CODES = (
    "AED|ARS|AUD|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|JPY|KES|KRW|MXN|MYR|NGN|NOK|NZD|PHP|"
    "PKR|PLN|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_NUMBER_PATTERN = (
    rf"^(?P<lead>[-+]?) ?(?P<before>(?:{_CURRENCY}|{_CURRENCY_CODES})?) ?(?P<sign>[-+]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?(?:[eE][-+]?\d+)?)"
    rf" ?(?P<after>(?:%|{_CURRENCY}|°?[^\W\d_]{{1,8}}(?:/[^\W\d_]{{1,4}})?[23]?)?)(?P<trail>-?)$"
)
MAGNITUDES = {
    **dict.fromkeys(["k", "thousand"], 1e3),
    **dict.fromkeys(["m", "mm", "mn", "mln", "mil", "mio", "million"], 1e6),
    **dict.fromkeys(["b", "bn", "bln", "mrd", "billion"], 1e9),
    **dict.fromkeys(["t", "tn", "trn", "trillion"], 1e12),
}
# These may also be meters, millimeters, bytes or tons.
AMBIGUOUS_MAGNITUDES = ("m", "mm", "MM", "mil", "b", "t", "T", "tn")
_MAGNITUDE = (
    rf"^(?P<head>\D*\d{{1,4}}(?:[.,]\d+)*) ?(?P<suffix>(?i:{'|'.join(MAGNITUDES)}))\.?"
    rf"(?P<tail>(?: ?(?:{_CURRENCY}|{_CURRENCY_CODES}))?[-)]?)$"
)
_SIGN_MARKER = r"^(?P<head>.*\d.*?) ?(?<![A-Za-z])(?P<suffix>(?i:cr|dr|credit|debit)|DB)\.?(?P<tail>)$"
_MEASUREMENT_UNIT = r"[ghls]|(?i:[mk]g|lb|oz|[ckm]m|mi|ft|in|ml|hr|hour|min|sec|day|week|month|yr|year)s?|.*[/°23].*"
_GROUPING = {".": "[,' ]", ",": "[.' ]"}
_ASCII_TRANSLATION = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{RIGHT SINGLE QUOTATION MARK}", "--'")


def tokenize_numbers(strings: pd.Series) -> pd.DataFrame:
    """Split formatted numbers into their components.

    Returns:
        One row per string, with the columns `digits`, `unit`, `negative`, `magnitude` (a suffix such as K) and
        `marker` (debit or credit). `digits` and `unit` are missing where the string is not a number.
    """
    strings, markers = _split_suffixes(strings.str.translate(_ASCII_TRANSLATION), _SIGN_MARKER)
    strings, magnitudes = _split_suffixes(strings, _MAGNITUDE)
    parts = strings.str.replace(rf"^((?:{_CURRENCY})?) ?\((.*)\)$", r"-\1\2", regex=True).str.extract(_NUMBER_PATTERN)
    negative = parts[["lead", "sign", "trail"]].eq("-").any(axis=1)
    tokens = pd.DataFrame({"digits": parts["digits"], "unit": parts["before"] + parts["after"], "negative": negative})
    return tokens.assign(magnitude=magnitudes, marker=markers)


def _split_suffixes(strings: pd.Series, pattern: str) -> tuple[pd.Series, pd.Series]:
    """Return the strings without the pattern's `suffix` group, and that group, which is empty where nothing matches."""
    parts = strings.str.extract(pattern)
    is_match = parts["suffix"].notna()
    return (parts["head"] + parts["tail"]).where(is_match, strings), parts["suffix"].where(is_match, "")


def convert_number_tokens(tokens: pd.DataFrame) -> pd.DataFrame:
    """Return the numbers with either decimal separator, in the columns "." and ",".

    A number is NaN where its digits do not match that separator with Western or Indian grouping.
    """
    digits, numbers = tokens["digits"].fillna("").astype(str), pd.DataFrame(index=tokens.index)
    for decimal, group in _GROUPING.items():
        integer_part = rf"\d*|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}(?!,)"
        is_valid = digits.str.fullmatch(rf"(?=.?\d)(?:{integer_part})(?:[{decimal}]\d*)?(?:[eE].*)?")
        plain_digits = digits.str.replace(group, "", regex=True).str.replace(decimal, ".")
        numbers[decimal] = plain_digits.where(is_valid & (plain_digits.str.count(r"\.") <= 1)).astype(float)
    return numbers.mask(tokens["negative"], -numbers, axis=0)


def is_currency(unit: str) -> bool:
    return bool(re.fullmatch(f"{_CURRENCY}|{_CURRENCY_CODES}", unit))


def has_english_currency(tokens: pd.DataFrame) -> bool:
    """Return whether the numbers are in dollars or pounds, which are written with a decimal point."""
    return bool(tokens["unit"].isin(["$", "US$", "£"]).any())


def is_measurement_unit(unit: str) -> bool:
    """Return whether a suffix is a common unit. An unknown one may be a multiplier or a sign."""
    return bool(re.fullmatch(_MEASUREMENT_UNIT, unit))


def is_same_unit(first: str, second: str) -> bool:
    """Compare units, ignoring plurals and case, except that a leading m (milli) differs from M (mega)."""
    singulars = {re.sub(r"(?<=\w\w)s$", "", unit.casefold()) for unit in (first, second)}
    return len(singulars) == 1 and first.startswith("m") == second.startswith("m")
