"""Replaces the values of secrets in what a job says. No I/O."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from farhand_protocol.model.spec import from_bytes, to_bytes

T = TypeVar("T")

MASK = b"***"
_SHORTEST = 4  # Anything shorter is all over ordinary output.
_LONG_LINE = 16  # A line of a secret that has this many bytes is masked by itself too.
_MORE_ESCAPES: list[dict[int, str]] = [
    {},
    {ord("/"): "\\/"},
    {ord(each): f"\\u{ord(each):04x}" for each in "<>&"},
]


class Masker:
    """With `is_terminal`, a secret's first bytes do not wait, or typed letters would not show."""

    def __init__(self, secrets: Iterable[bytes], *, is_terminal: bool = False) -> None:
        forms = {form for each in secrets if len(each) >= _SHORTEST for form in _forms(each)}
        self.secrets = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self.secrets)) or b"(?!)")
        self._waits_from = _SHORTEST if is_terminal else 1
        # For each stream, its end if that may be a secret's start, and how much of that is out.
        self._tails = defaultdict[str, tuple[bytes, int]](lambda: (b"", 0))

    def feed(self, stream: str, data: bytes) -> bytes:
        """What can be passed on now."""
        tail, position = self._tails[stream]
        text, pieces, searched = tail + data, [], 0
        undecided = self._first_undecided(text, 0)
        for found in self._pattern.finditer(text):
            if found.start() >= undecided:
                break
            pieces += [text[position : found.start()], MASK]
            position = searched = found.end()
            if searched > undecided:
                undecided = self._first_undecided(text, searched)
        end = len(text) if len(text) - undecided < self._waits_from else max(undecided, position)
        self._tails[stream] = text[undecided:], end - undecided
        return b"".join([*pieces, text[position:end]])

    def flush(self, stream: str) -> bytes:
        tail, passed_on = self._tails.pop(stream, (b"", 0))
        masked = self._pattern.sub(MASK, tail)
        return masked if masked != tail else tail[passed_on:]

    def hide(self, text: str) -> str:
        masked = self._pattern.sub(MASK, raw := text.encode(errors="surrogatepass"))
        return text if masked == raw else masked.decode(errors="replace")

    def hide_in(self, value: Any) -> Any:
        """In all the text of JSON's kinds of value, and in place of a number that is a secret."""
        match value:
            case str():
                return self.hide(value)
            case int() if type(value) is int and self._pattern.fullmatch(b"%d" % value):
                return MASK.decode()
            case list():
                return [self.hide_in(each) for each in value]
            case dict():
                return {self.hide_in(key): self.hide_in(each) for key, each in value.items()}
        return value

    def hide_fields(self, struct: T, *names: str) -> T:
        fields = {name: self.hide_in(getattr(struct, name)) for name in names}
        return msgspec.structs.replace(struct, **fields)  # type: ignore[type-var]

    def _first_undecided(self, text: bytes, start: int) -> int:
        """Where a secret may begin that the text has not finished."""
        first = len(text)
        for secret in self.secrets:
            at = max(start, len(text) - len(secret) + 1)
            while (at := text.find(secret[:1], at, first)) >= 0:
                if secret.startswith(text[at:]):
                    first = at
                    break
                at += 1
        return first


def _forms(secret: bytes) -> set[bytes]:
    """As it is, as a terminal shows it, on one line, and inside one or two JSON strings."""
    once = _in_json(secret)
    forms = {secret, secret.replace(b"\n", b"\r\n"), b" ".join(secret.split()), *once}
    forms.update(*map(_in_json, once))
    # A tool that numbers or indents the lines of a key would otherwise show all of it.
    forms.update(line for line in map(bytes.strip, secret.splitlines()) if len(line) >= _LONG_LINE)
    return {form for form in forms if len(form) >= _SHORTEST}


def _in_json(secret: bytes) -> set[bytes]:
    """With the escapes that JSON needs, and with those that the encoders of PHP and Go add."""
    usual = [json.dumps(from_bytes(secret), ensure_ascii=each)[1:-1] for each in (True, False)]
    return {to_bytes(text.translate(more)) for text in usual for more in _MORE_ESCAPES}
