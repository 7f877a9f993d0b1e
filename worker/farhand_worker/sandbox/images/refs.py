"""What an image's name means, in the words that skopeo takes."""

import os
import stat
from ipaddress import ip_address
from typing import NamedTuple

_LARGEST_DOCUMENT = 4 * 1024 * 1024  # What registries allow a manifest.


class Layout(NamedTuple):
    folder: str
    tag: str

    @property
    def address(self) -> str:
        return f"oci:{self.folder}:{self.tag}".removesuffix(":")

    def read(self, name: str) -> bytes:
        """One of its JSON documents. Raises OSError, and never waits for a pipe or a device."""
        path = os.path.join(self.folder, name)
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError(0, "Not a regular file")
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            if len(text := file.read(_LARGEST_DOCUMENT + 1) or b"") > _LARGEST_DOCUMENT:
                raise OSError(0, "File too large")
        return text


class Remote(NamedTuple):
    name: str
    version: str  # `:TAG`, `@DIGEST` or nothing.

    @property
    def address(self) -> str:
        # With this in front, no name can pass for a flag or for another transport.
        return f"docker://{self.name}{self.version}"

    def at(self, digest: str) -> "Remote":
        return Remote(self.name, f"@{digest}")

    @property
    def is_on_loopback(self) -> bool:
        registry, slash, _ = self.name.partition("/")
        host = registry[1:].partition("]")[0] if registry[:1] == "[" else registry.partition(":")[0]
        try:
            return bool(slash) and (host == "localhost" or ip_address(host).is_loopback)
        except ValueError:
            return False


def read_ref(ref: str) -> Layout | Remote:
    """`ref` has passed `parse_image`."""
    if ref.startswith("oci:/"):
        folder, _, tag = ref.removeprefix("oci:").partition(":")
        return Layout(folder, tag)
    tagged, at, digest = ref.partition("@")
    path, slash, last = tagged.rpartition("/")
    last, colon, tag = last.partition(":")
    # Given both, Docker ignores the tag, and skopeo would refuse.
    return Remote(path + slash + last, at + digest or colon + tag)
