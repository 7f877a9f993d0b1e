"""`--network public`: slirp4netns makes the connections, and a firewall keeps them to the internet.

The firewall is in the sandbox's network namespace. No job has a capability there, so none can
change it or send raw packets past it.
"""

import socket
from collections.abc import Iterable
from ipaddress import IPv4Network, collapse_addresses
from typing import NamedTuple

import psutil

RESOLVER = "10.0.2.3"  # slirp4netns passes queries for this address to the worker's own resolver.

_NOT_PUBLIC = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
    *("192.0.0.0/24", "192.0.2.0/24", "192.168.0.0/16", "198.18.0.0/15", "198.51.100.0/24"),
    *("203.0.113.0/24", "224.0.0.0/3"),
    "168.63.129.16/32",  # Azure's service for its own machines has a public address.
)


class PublicNetwork(NamedTuple):
    """The paths of its two programs."""

    slirp4netns: str
    nft: str

    def gateway(self) -> list[str]:
        options = "--configure", "--mtu=65520", "--disable-host-loopback"
        return [self.slirp4netns, *options, "--enable-sandbox", "--enable-seccomp"]

    def firewall(self) -> list[str]:
        addresses = (each for found in psutil.net_if_addrs().values() for each in found)
        return [self.nft, rules(it.address for it in addresses if it.family == socket.AF_INET)]


def rules(own_addresses: Iterable[str]) -> str:
    """Only IPv4 leaves the sandbox."""
    closed = ", ".join(
        map(str, collapse_addresses(map(IPv4Network, [*_NOT_PUBLIC, *own_addresses])))
    )
    return f"""table inet farhand {{
        chain output {{
            type filter hook output priority 0; policy drop;
            oif lo accept;
            ip daddr {RESOLVER} meta l4proto {{ tcp, udp }} th dport 53 accept;
            ip daddr != {{ {closed} }} accept;
            meta l4proto tcp reject with tcp reset;
        }};
    }}"""
