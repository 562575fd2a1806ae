"""Column names, numbers and truth values, as people spell them."""

import re
from collections.abc import Iterable

from workbench.model.config import KnobValue
from workbench.model.errors import InputError, one_line
from workbench.model.problem import MAX_SIZE

_BLANKS = frozenset({"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "none", "null"})
_SPACES = " '_\u00a0\u202f\u2009\u2019"
_GROUPED = re.compile(rf"[1-9]\d{{0,2}}([,{_SPACES}]\d{{3}})+(\.0*)?")
_WHOLE = re.compile(r"[+-]?(\d{1,18}([.,]0{0,2}|\.0{4,})?|\d{4,18}[.,]0+)")
_EXPONENT = re.compile(r"\d(\.\d{1,18})?[eE]\+?\d{1,2}")
AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
"""A number whose mark may be a decimal one, or may separate thousands."""
_DECIMALS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d{{1,3}})?"
    )
    for mark, other in (".,", ",.")
}
_TRUTH = dict.fromkeys(["true", "yes", "y", "t", "1", "1.0"], True)
_TRUTH |= dict.fromkeys(["false", "no", "n", "f", "0", "0.0"], False)
_SPELLINGS = {
    **dict.fromkeys(["count", "call_count", "calls"], "weight"),
    **dict.fromkeys(["batch_count", "batchcount"], "batch"),
    **dict.fromkeys(["datatype", "data_type"], "dtype"),
    "cunum": "cu_num",
    "gcn_arch_name": "gcnarchname",
    **dict.fromkeys(["outdtype", "output_dtype"], "out_dtype"),
    **dict.fromkeys(["trans_a", "transpose_a", "a_t"], "transa"),
    **dict.fromkeys(["trans_b", "transpose_b", "b_t"], "transb"),
}


def is_blank(text: str) -> bool:
    """Whether a cell says that it has no value."""
    return text.strip().lower() in _BLANKS


def column_name(text: object) -> str:
    """The standard spelling of a heading: `Latency (µs)` becomes latency_us."""
    words = re.findall(r"[^\W_]+", str(text).casefold().replace("\u03bc", "u"))
    return _SPELLINGS.get(name := "_".join(words), name)


def sizes(m: str, n: str, k: str) -> tuple[int, int, int]:
    if m.isdecimal() and n.isdecimal() and k.isdecimal() and len(m) < 10 and len(n) < 10 and len(k) < 10:
        plain = int(m), int(n), int(k)  # Nine digits are within MAX_SIZE.
        if 0 not in plain:
            return plain
    return size(m, "M"), size(n, "N"), size(k, "K")


def size(text: str, dim: str) -> int:
    value = int(text) if text.isdecimal() and len(text) < 19 else whole_number(text.strip(), dim)
    if not 1 <= value <= MAX_SIZE:
        raise InputError(f"{dim} must be a whole number from 1 to {MAX_SIZE}, not {value}")
    return value


def whole_number(text: str, field: str) -> int:
    """Reads 4096, 4,096 and 4096.0, and refuses 4.096 as ambiguous."""
    text = text.removeprefix("'")
    if _GROUPED.fullmatch(text) and len(text) < 30:
        return int(re.sub(r"\D", "", text.partition(".")[0]))
    if re.fullmatch(r"\d{1,3}(\.\d{3})+", text):
        raise InputError(f"{field} is {text!r}, where the point may or may not mark thousands; leave it out")
    if _WHOLE.fullmatch(text):
        return int(re.split("[.,]", text)[0])
    if _EXPONENT.fullmatch(text) and float(text).is_integer():
        digits = len(re.sub(r"\D", "", text.lower().partition("e")[0]))
        if digits < len(str(int(float(text)))):
            raise InputError(f"{field} is {text!r}, which may have been rounded; write all its digits")
        return int(float(text))
    raise InputError(f"{field} must be a whole number from 1, not {one_line(text, 40)!r}")


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The decimal mark of the first number that can be read in only one way."""
    for text in texts:
        if ("," in text or "." in text) and any(map(str.isdigit, text)):
            marks = [mark for mark, pattern in _DECIMALS.items() if pattern.fullmatch(text.strip())]
            if len(marks) == 1:
                return marks[0]
    return None


def number(text: str, field: str, mark: str | None = None) -> float:
    """`mark` is the table's decimal mark, if that is known. It settles 1,234 and 1.234."""
    if mark == "." and text.replace(".", "", 1).isdecimal():
        return float(text)
    text = text.strip().removeprefix("'").replace("\u2212", "-")
    if text.lower().lstrip("+-") in ("inf", "infinity", "nan"):
        return float(text.lower().lstrip("+-")) * (-1 if text[0] == "-" else 1)
    if mark is None and "," in text and AMBIGUOUS.fullmatch(text):
        raise InputError(f"{field} is {text!r}, where the comma may or may not mark thousands; use a point")
    for tried in (mark or ".", ".", ","):
        if _DECIMALS[tried].fullmatch(text) and re.match(r"[+-]?[.,]?\d", text):
            return float(re.sub(rf"[^\d{tried}eE+-]", "", text).replace(",", "."))
    raise InputError(f"{field} must be a number, not {one_line(text, 40)!r}")


def truth(text: str, field: str) -> bool:
    if (word := text.strip().lower()) not in _TRUTH:
        raise InputError(f"{field} cannot be {one_line(text, 40)!r}; accepted: true, false")
    return _TRUTH[word]


def knob_value(text: str, mark: str | None) -> KnobValue:
    """A knob's cell as a truth value or a number if it is one, else as text."""
    if text.isdecimal() and len(text) < 19:
        return int(text)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[+-]?\d+", text):
        return int(text) if len(text) < 19 else text
    if "_" in text or not _DECIMALS[mark or "."].fullmatch(text) or not re.match(r"[+-]?[.,]?\d", text):
        return text
    value = number(text, "", mark or ".")
    return text if abs(value) > 2**53 else int(value) if value.is_integer() else value


def unguarded(text: str) -> str:
    """Removes the apostrophe that keeps a spreadsheet from running text as a formula."""
    return text[1:] if text.startswith(("'=", "'+", "'-", "'@", "'\t", "'\r")) else text
