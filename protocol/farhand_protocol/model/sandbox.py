"""What a job or a workspace asks of its sandbox, and the checks of those options."""

import os
import re
from collections.abc import Callable, Iterable
from ipaddress import ip_address
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.names import check_text
from farhand_protocol.model.units import show_value

MOST_ITEMS = 64

# A worker's labels that say what it can do. A job that needs one has it in its route.
CAN_SANDBOX, CAN_PULL, HAS_SECRET = "~sandbox", "~images", "~secret."


_LABEL = r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?"
_HOST = re.compile(rf"(?P<host>(\*\.)?({_LABEL}\.)*{_LABEL}|\[[0-9a-f:.]+\])(:(?P<port>[0-9]+))?")
_REGISTRY_IMAGE = re.compile(r"[A-Za-z0-9\[][A-Za-z0-9_.:/@\[\]-]{0,511}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")


class SandboxSpec(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    image: str | None = None
    allow_hosts: list[str] = []
    network: Literal["host"] | None = None
    mounts: list[str] = []

    def __post_init__(self) -> None:
        if self.image is not None:
            parse_image(self.image, "image")
        parse_hosts(self.allow_hosts, "allow hosts")
        parse_mounts(self.mounts, "mounts")
        if self.network and self.allow_hosts:
            raise InvalidInput("--network host reaches every host, so --allow-host would not limit")

    def what_exceeds(self, other: "SandboxSpec") -> str | None:
        """The first option that asks for more than `other` gives, as it is typed."""
        if self.image not in (None, other.image):
            return f"--image {self.image}"
        if self.network and not other.network:
            return "--network host"
        for host in self.allow_hosts:
            if not other.network and host not in other.allow_hosts:
                return f"--allow-host {host}"
        for mount in self.mounts:
            if mount not in other.mounts and f"{mount}:rw" not in other.mounts:
                return f"--mount {mount}"
        return None

    def what_is_looser(self, other: "SandboxSpec") -> str | None:
        """An option of `other` that allows more hosts or mounts than this one lists."""
        if self.allow_hosts and other.network:
            return "--network host"
        for flag, given, has in (
            ("--allow-host", self.allow_hosts, other.allow_hosts),
            ("--mount", self.mounts, other.mounts),
        ):
            if given and (more := set(has) - set(given)):
                return f"{flag} {min(more)}"
        return None


class Mount(NamedTuple):
    path: str
    is_writable: bool

    @classmethod
    def read(cls, text: str) -> "Mount":
        return cls(text.removesuffix(":rw"), text.endswith(":rw"))


class HostRule(NamedTuple):
    host: str  # A name in lower case, `*.` and a name, or an address without brackets.
    port: int | None  # None for any.

    @classmethod
    def read(cls, text: str) -> "HostRule":
        """Raises ValueError."""
        if not (found := _HOST.fullmatch(text.lower())):
            raise ValueError
        host, port = found["host"], int(found["port"]) if found["port"] else None
        if port is not None and not 0 < port < 65536:
            raise ValueError
        return cls(str(ip_address(host[1:-1])) if host[0] == "[" else host, port)


def why_not_in_workspace(asked: SandboxSpec | None, has: SandboxSpec | None) -> str | None:
    if asked is None:
        return None
    if has is None:
        return "was made without a sandbox, and cannot be given one; make a new one with it"
    if excess := asked.what_exceeds(has):
        return f"was made without {excess}, and its sandbox cannot be changed; make a new one"
    if looser := asked.what_is_looser(has):
        return (
            f"also has {looser}, and its sandbox cannot be changed; make a new one, "
            "or leave the options out to use it as it is"
        )
    return None


def abilities_for(sandbox: SandboxSpec | None, secrets: Iterable[str]) -> list[str]:
    needed = [] if sandbox is None else [CAN_PULL if sandbox.image else CAN_SANDBOX]
    return needed + [HAS_SECRET + name for name in secrets]


def add_abilities(route: str | None, abilities: Iterable[str]) -> str:
    return "+".join(filter(None, [route, *(f"{name}=1" for name in abilities)]))


def abilities_in(route: str) -> list[str]:
    names = (pair.partition("=")[0] for pair in route.split("+"))
    known = CAN_SANDBOX, CAN_PULL, HAS_SECRET
    return [name for name in names if name.startswith(known)]


def encode_sandbox(sandbox: SandboxSpec | None) -> str:
    return "" if sandbox is None else msgspec.json.encode(sandbox).decode()


def decode_sandbox(text: str) -> SandboxSpec | None:
    try:
        return msgspec.json.decode(text, type=SandboxSpec) if text else None
    except msgspec.MsgspecError as error:
        raise InvalidInput(str(error)) from None


def parse_image(given: object, what: str) -> str:
    """A registry's reference, or `oci:/FOLDER[:TAG]` for a layout on the worker."""
    text = check_text(given, what).removeprefix("docker://")  # type: ignore[arg-type]
    if text.startswith("oci:/") or (_REGISTRY_IMAGE.fullmatch(text) and text[:4] != "oci:"):
        return text
    raise InvalidInput(
        f"{what}: {show_value(given)} is not an image (try python:3.13, or oci:/FOLDER:TAG)"
    )


def parse_network(given: object, what: str) -> str:
    if given != "host":
        raise InvalidInput(f"{what}: {show_value(given)} is not a network; there is only host")
    return "host"


def parse_hosts(given: object, what: str) -> list[str]:
    def check(text: str) -> str:
        try:
            HostRule.read(text)
        except ValueError:
            raise InvalidInput(
                f"{what}: {show_value(text)} is not HOST[:PORT] "
                "(try example.org, '*.example.com:443' or '[::1]:8080')"
            ) from None
        return text.lower()

    return _parse_each(given, what, check)


def parse_mounts(given: object, what: str) -> list[str]:
    def check(text: str) -> str:
        path, is_writable = Mount.read(text.removesuffix(":ro"))
        if not path.startswith("/") or ":/" in path:
            raise InvalidInput(
                f"{what}: {show_value(text)} is not PATH[:rw], with an absolute path on the worker"
            )
        if (path := os.path.normpath("/" + path.lstrip("/"))) == "/":
            raise InvalidInput(f"{what}: a sandbox has a root of its own, so name a folder below /")
        return path + ":rw" * is_writable

    return _parse_each(given, what, check)


def parse_secrets(given: object, what: str) -> list[str]:
    def check(name: str) -> str:
        if not is_secret_name(name):
            # Not quoted, since it may be the value.
            raise InvalidInput(f"{what}: give the name of a variable alone, such as API_KEY")
        return name

    return _parse_each(given, what, check)


def is_secret_name(name: str) -> bool:
    return bool(_VARIABLE.fullmatch(name))


def _parse_each(given: object, what: str, check: Callable[[str], str]) -> list[str]:
    """One value or several, sorted so that equal sets are stored alike."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | dict)
    items = list(given) if is_many else [given]  # type: ignore[call-overload]
    if len(items) > MOST_ITEMS:
        raise InvalidInput(f"{what}: {len(items)} are over the limit of {MOST_ITEMS}")
    texts: list[Any] = [os.fspath(it) if isinstance(it, os.PathLike) else it for it in items]
    return sorted({check(check_text(text, what)) for text in texts})
