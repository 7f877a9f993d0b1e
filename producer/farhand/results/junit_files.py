"""Reads the JUnit files that a job has collected. They are not trusted."""

import math
import re
from contextlib import suppress
from pathlib import Path
from xml.parsers import expat

from junitparser import JUnitXml, TestCase, TestSuite

from farhand.results.text import format_size

# Parsing takes about ten times a file's size in memory.
LARGEST = 32 << 20
_LONGEST_PROLOG = 1 << 16
_ROOTS = ("testsuites", "testsuite")
_TIME = re.compile(r"(-?[\d.,]*\d)(?:s|secs?|seconds?)?")
# What may stand between thousands, apart from `.` and `,`. The last is Arabic.
_GROUPING = re.compile("[\\s'\u2019\u066c]")
_LIKE_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


class BrokenReport(Exception):
    """The text says why."""


class _Root(Exception):
    def __init__(self, name: str, has_declarations: bool = False) -> None:
        self.name, self.has_declarations = name, has_declarations


def read_suites(path: Path) -> list[TestSuite] | None:
    """With their counts made anew. None for a file of another kind."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            root = _find_root(data := file.read(_LONGEST_PROLOG))
            if (root.name not in _ROOTS) if root else (path.suffix.lower() != ".xml"):
                return None
            if root is None:
                raise BrokenReport("it does not begin as XML" if data else "it is empty")
            if root.has_declarations:
                raise BrokenReport("it has entity or other declarations, which are not expanded")
            if len(data := data + file.read(LARGEST)) > LARGEST:
                raise BrokenReport(f"it is larger than {format_size(LARGEST)}")
        return _parse(data)
    except OSError as error:
        raise BrokenReport(error.strerror or str(error)) from None
    except (SyntaxError, ValueError) as error:
        raise BrokenReport(str(error)[:200]) from None
    except RecursionError:
        raise BrokenReport("it is nested too deeply") from None


def _find_root(start: bytes) -> _Root | None:
    """Stops before any declaration is read."""

    def on_doctype(name: str, system: object, public: object, has_declarations: int) -> None:
        if has_declarations:
            raise _Root(name if name.lower() in ("html", "svg") else _ROOTS[0], True)

    def on_element(name: str, attributes: object) -> None:
        raise _Root(name)

    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler, parser.StartElementHandler = on_doctype, on_element
    try:
        with suppress(expat.ExpatError, LookupError, ValueError):
            parser.Parse(start)
    except _Root as root:
        return root
    return None


def _parse(data: bytes) -> list[TestSuite]:
    report = JUnitXml.fromstring(data)
    _normalize_times(report)
    suites = list(report)
    if loose := list(report.iterchildren(TestCase)):  # As Node's test runner writes them.
        suites.append(TestSuite(report.name or "tests"))
        suites[-1].extend(loose)
    for suite in suites:
        suite.update_statistics()
        if not math.isfinite(suite.time or 0):
            raise ValueError("a case's time is not a number")
    return suites


def _normalize_times(report: JUnitXml) -> None:
    """Runners write times as their locale does, and junitparser drops every comma."""
    cases = [each for each in report._elem.iter("testcase") if each.get("time")]
    # "1,234" is 1.234 s, unless the file's other cases have a point before their fraction.
    has_points = any(re.search(r"\.\d*\Z", each.attrib["time"]) for each in cases)
    for element in (*cases, *report._elem.iter("testsuite")):
        written = _GROUPING.sub("", element.get("time", "")).replace("\u066b", ",")
        if found := _TIME.fullmatch(written):
            element.set("time", _with_point(found[1], has_points))


def _with_point(number: str, has_points: bool) -> str:
    """The last separator starts the fraction, unless it is also used between thousands."""
    digits = "".join(str(int(each)) if each.isdigit() else each for each in number)
    mark = max(".,", key=digits.rfind)
    is_whole = digits.count(mark) != 1 or (has_points and _LIKE_THOUSANDS.fullmatch(digits))
    whole, point, fraction = (digits, "", "") if is_whole else digits.partition(mark)
    return re.sub("[.,]", "", whole) + "." * len(point) + fraction
