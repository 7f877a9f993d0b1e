"""What a job or a workspace asks of its sandbox, and the checks of those options."""

import os
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from ipaddress import ip_address
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.names import check_text
from farhand_protocol.model.units import format_size, show_value

MOST_ITEMS = 64

# A worker's labels that say what it can do. A job that needs one has it in its route.
CAN_SANDBOX, CAN_PULL, HAS_SECRET = "~sandbox", "~images", "~secret."
HAS_USERS, HAS_PUBLIC_NETWORK, CAN_BUILD = "~users", "~public", "~builds"
# What users call them. Each comes after those that it depends on.
FEATURES = {
    CAN_SANDBOX: "sandbox",
    CAN_PULL: "images",
    HAS_USERS: "real root",
    HAS_PUBLIC_NETWORK: "public network",
    CAN_BUILD: "builds",
}

Network = Literal["host", "public"]
Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]

_LABEL = r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?"
_HOST = re.compile(rf"(?P<host>(\*\.)?({_LABEL}\.)*{_LABEL}|\[[0-9a-f:.]+\])(:(?P<port>[0-9]+))?")
_REGISTRY_IMAGE = re.compile(r"[A-Za-z0-9\[][A-Za-z0-9_.:/@\[\]-]{0,511}")
_USER = re.compile(r"[^\s:\0]{1,256}(:[^\s:\0]{1,256})?")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")


class SandboxSpec(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    image: str | None = None
    allow_hosts: list[str] = []
    network: Network | None = None
    mounts: list[str] = []
    dockerfile: Digest | None = None  # The archive that has `Dockerfile` and the folder `context`.
    build_network: Network | None = None
    real_root: bool = False  # It must not fall back to an image with one user.
    disk: Annotated[int, Meta(ge=1)] | None = None
    # Only a workspace's has these two. A job's own are in its spec and its record.
    memory: Annotated[int, Meta(ge=1)] | None = None
    cpus: Annotated[float, Meta(gt=0)] | None = None
    in_workdir: bool = False  # Nothing is synced, so its folder is the image's WORKDIR.

    def __post_init__(self) -> None:
        if self.image is not None:
            parse_image(self.image, "image")
        parse_hosts(self.allow_hosts, "allow hosts")
        parse_mounts(self.mounts, "mounts")
        if self.network and self.allow_hosts:
            raise InvalidInput(
                f"--network {self.network} needs no proxy, so --allow-host would not limit it"
            )
        if self.image and self.dockerfile:
            raise InvalidInput("give either --image or --dockerfile, not both")
        if self.build_network and not self.dockerfile:
            raise InvalidInput("--build-network is for --dockerfile, which is missing")

    @property
    def has_image(self) -> bool:
        return bool(self.image or self.dockerfile)

    def what_exceeds(self, other: "SandboxSpec") -> str | None:
        """The first option that asks for more than `other` gives, as it is typed."""
        if self.image not in (None, other.image):
            return f"--image {self.image}"
        if self.dockerfile not in (None, other.dockerfile):
            return "this --dockerfile, or with other files beside it"
        if self.network not in (None, other.network) and other.network != "host":
            return f"--network {self.network}"
        for limit in ("disk", "memory", "cpus"):
            if (asked := getattr(self, limit)) not in (None, has := getattr(other, limit)):
                show = "{:g}".format if limit == "cpus" else format_size
                return f"--{limit} {show(asked)} (it has {show(has) if has else 'no limit'})"
        for host in self.allow_hosts:
            if not other.network and host not in other.allow_hosts:
                return f"--allow-host {host}"
        for mount in self.mounts:
            if mount not in other.mounts and f"{mount}:rw" not in other.mounts:
                return f"--mount {mount}"
        return None

    def what_is_looser(self, other: "SandboxSpec") -> str | None:
        """An option of `other` that allows more hosts or mounts than this one lists."""
        if other.network not in (None, self.network) and (self.allow_hosts or self.network):
            return f"--network {other.network}"
        for flag, given, has in (
            ("--allow-host", self.allow_hosts, other.allow_hosts),
            ("--mount", self.mounts, other.mounts),
        ):
            if given and (more := set(has) - set(given)):
                return f"{flag} {min(more)}"
        return None


class PackedDockerfile(str):
    """In place of the path that `dockerfile` takes: the id of the archive that it was packed as."""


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
    needed = []
    if sandbox:
        needed.append(CAN_PULL if sandbox.has_image else CAN_SANDBOX)
        needed += [HAS_USERS] * (sandbox.real_root and sandbox.has_image)
        needed += [HAS_PUBLIC_NETWORK] * ("public" in (sandbox.network, sandbox.build_network))
        needed += [CAN_BUILD] * bool(sandbox.dockerfile)
    return needed + [HAS_SECRET + name for name in secrets]


def add_abilities(route: str | None, abilities: Iterable[str]) -> str:
    return "+".join(filter(None, [route, *(f"{name}=1" for name in abilities)]))


def abilities_in(route: str) -> list[str]:
    names = (pair.partition("=")[0] for pair in route.split("+"))
    return [name for name in names if name in FEATURES or name.startswith(HAS_SECRET)]


def encode_sandbox(sandbox: SandboxSpec | None) -> str:
    return "" if sandbox is None else msgspec.json.encode(sandbox).decode()


@lru_cache(maxsize=256)  # Each job of a workspace brings the same text.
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
    if given not in ("public", "host"):
        raise InvalidInput(f"{what}: {show_value(given)} is not a network (try public or host)")
    return str(given)


def parse_dockerfile(given: object, what: str) -> str:
    """A path stands for an archive that does not exist, until it has been packed."""
    return str(given) if isinstance(given, PackedDockerfile) else "0" * 64


def parse_user(given: object, what: str) -> str:
    text = str(given) if type(given) is int and given >= 0 else given
    if not (isinstance(text, str) and _USER.fullmatch(text) and text.isprintable()):
        raise InvalidInput(f"{what}: {show_value(given)} is not USER[:GROUP], by name or number")
    return text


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
