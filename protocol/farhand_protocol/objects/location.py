"""The URL of a store."""

import os
import posixpath
import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from farhand_protocol.model.errors import InvalidInput

_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]{1,254}", re.ASCII)
_PART_OF_A_PREFIX = re.compile(r"(?!\.\.?$)[\w.=+-]+", re.ASCII)
_FORMS = "give file:///shared/folder or s3://bucket/prefix"


class Location(NamedTuple):
    bucket: str | None  # None for a folder.
    path: str

    @classmethod
    def parse(cls, url: str) -> "Location":
        """No message repeats the URL, since it may hold a secret."""
        if not isinstance(url, str):
            raise InvalidInput(f"a store's URL is text: {_FORMS}")
        scheme, _, rest = url.partition("://")
        host, slash, path = rest.partition("/")
        if "?" in rest or "@" in host or (scheme == "s3" and (":" in host or "@" in path)):
            raise InvalidInput(
                "a store's URL takes no credentials, host or options: each machine has its own in "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
            )
        if scheme == "file" and not host and slash:
            with suppress(UnicodeError):
                if "\0" not in (folder := os.fsdecode(unquote_to_bytes(os.fsencode(path)))):
                    return cls(None, posixpath.normpath("/" + folder.lstrip("/")))
        parts = list(filter(None, path.split("/")))
        if scheme == "s3" and _BUCKET.fullmatch(host):
            if not all(map(_PART_OF_A_PREFIX.fullmatch, parts)):
                raise InvalidInput("a store's prefix takes letters, digits and any of _.=+-/")
            return cls(host, "/".join(parts))
        raise InvalidInput(f"that is not the URL of a store: {_FORMS}")

    @property
    def url(self) -> str:
        if self.bucket is None:
            return "file://" + quote(os.fsencode(self.path))
        return f"s3://{self.bucket}/{self.path}".rstrip("/")
