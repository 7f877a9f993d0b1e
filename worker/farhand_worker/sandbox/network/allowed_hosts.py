"""Which hosts and addresses a sandbox may reach. Nothing here does I/O."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple

from farhand_protocol.model.sandbox import HostRule
from farhand_worker.sandbox.places import HOST_NAME

Address = IPv4Address | IPv6Address

LOOPBACK = ("127.0.0.1", "::1")
_LONGEST_NAME = 253
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Some releases of Python take these for global.
_RESERVED = [ip_network(each) for each in ("192.0.0.0/24", "2001::/23", "3fff::/20")]


class Target(NamedTuple):
    host: str  # A name in lower case without a trailing dot, or an address without brackets.
    port: int

    @classmethod
    def read(cls, authority: str, default_port: int | None = None) -> "Target":
        """From HOST[:PORT]. Raises ValueError. What it accepts is short and printable."""
        if not authority.isascii() or "*" in authority:
            raise ValueError
        name, colon, rest = authority.partition(":")
        host, port = HostRule.read(name.removesuffix(".") + colon + rest)
        if (port := port or default_port) is None or len(host) > _LONGEST_NAME:
            raise ValueError
        return cls(_normalize(host), port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_named(target: Target, rules: Sequence[HostRule]) -> bool:
    host = _normalize(target.host)
    is_name = _as_address(host) is None
    patterns = (_normalize(rule.host) for rule in rules if rule.port in (None, target.port))
    return any(
        host == pattern or (is_name and pattern.startswith("*.") and host.endswith(pattern[1:]))
        for pattern in patterns
    )


def known_addresses(host: str) -> Sequence[str]:
    """The addresses of a host that needs no lookup, and none for any other."""
    if host == "localhost":
        return LOOPBACK
    return [] if _as_address(host) is None else [host]


def may_connect(target: Target, address: str, rules: Sequence[HostRule]) -> bool:
    """Whether `address`, which `target` resolved to, may be reached."""
    if not is_named(target, rules):
        return False
    if target.host == "localhost" and address in LOOPBACK:
        return True  # A rule for this name can mean nothing else.
    return is_global(ip_address(address)) or is_named(Target(address, target.port), rules)


def is_global(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_global(IPv4Address(address.packed[-4:]))
        if (inner := address.ipv4_mapped or address.sixtofour) is not None:
            return is_global(inner)
        if address not in _GLOBAL_UNICAST:
            return False
    is_reserved = any(address in network for network in _RESERVED)
    return address.is_global and not address.is_multicast and not is_reserved


def explain_unnamed(target: Target) -> str:
    return f"the sandbox may not reach {target}; {_flag_for(target)} would allow it"


def explain_not_global(target: Target, address: str) -> str:
    return (
        f"the sandbox may not reach {target}, since {address} is not a public address; "
        f"adding {_flag_for(Target(address, target.port))} would allow it"
    )


def proxy_variables(port: int, rules: Sequence[HostRule]) -> dict[str, str]:
    """A loopback host is the sandbox's own, unless a rule names it: then it is the worker's."""
    named = {_normalize(rule.host) for rule in rules}
    own = [host for host in ("localhost", *LOOPBACK, "0.0.0.0", HOST_NAME) if host not in named]
    url = f"http://127.0.0.1:{port}"
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join(own)}
    variables |= {name.upper(): value for name, value in variables.items()}
    # Node and Java ignore those, and Maven ignores Java's own settings unless it is told.
    java = [f"-D{it}.proxyHost=127.0.0.1 -D{it}.proxyPort={port}" for it in ("http", "https")]
    java.append("-Dhttp.nonProxyHosts=" + "|".join(f"[{it}]" if ":" in it else it for it in own))
    java.append("-Daether.connector.http.useSystemProperties=true")
    return variables | {"NODE_USE_ENV_PROXY": "1", "JAVA_TOOL_OPTIONS": " ".join(java)}


def _flag_for(target: Target) -> str:
    # A shell would take the brackets for a pattern.
    return f"--allow-host '{target}'" if ":" in target.host else f"--allow-host {target}"


def _normalize(host: str) -> str:
    host = host.lower().removesuffix(".")
    if isinstance(address := _as_address(host), IPv6Address):
        return str(address.ipv4_mapped or address)
    return host


def _as_address(host: str) -> Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None
