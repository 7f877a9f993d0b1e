"""The rules of `--allow-host`, as pure functions: no address here is ever contacted."""

import shlex

import pytest

from farhand_protocol.model.sandbox import HostRule
from farhand_worker.sandbox.network.allowed_hosts import (
    Target,
    explain_not_global,
    explain_unnamed,
    is_named,
    may_connect,
    proxy_variables,
)

SITE = Target("example.com", 443)
NOT_GLOBAL_V4 = [
    *("10.0.0.1", "172.16.0.1", "192.168.1.1", "127.0.0.1", "127.9.9.9", "169.254.1.1"),
    *("224.0.0.1", "0.0.0.0", "100.64.0.1", "255.255.255.255", "192.0.0.192", "198.18.0.1"),
]
NOT_GLOBAL_V6 = ["::", "::1", "fe80::1", "fd00::1", "fec0::1", "ff0e::1", "::10.0.0.1", "2001::1"]


def rules(*texts):
    return [HostRule.read(text) for text in texts]


def forms_of(address):
    six_to_four = "2002:{:02x}{:02x}:{:02x}{:02x}::1".format(*map(int, address.split(".")))
    return [address, f"::ffff:{address}", f"64:ff9b::{address}", six_to_four]


@pytest.mark.parametrize(
    ("rule", "asked", "expected"),
    [
        ("example.com", "example.com:22", True),
        ("Example.com", "EXAMPLE.COM.:443", True),
        ("example.com", "www.example.com:443", False),
        ("example.com:443", "example.com:443", True),
        ("example.com:443", "example.com:80", False),
        ("*.example.com", "a.example.com:443", True),
        ("*.example.com", "a.b.example.com.:443", True),
        ("*.example.com", "example.com:443", False),
        ("*.example.com", "evilexample.com:443", False),
        ("*.example.com", "a.example.com.evil.test:443", False),
        ("*.0.0.1", "127.0.0.1:80", False),
        ("127.0.0.1", "2130706433:80", False),
        ("127.0.0.1", "localhost:80", False),
        ("127.0.0.1", "[::ffff:127.0.0.1]:80", True),
        ("[::1]:80", "[0:0::1]:80", True),
    ],
)
def test_which_hosts_a_rule_names(rule, asked, expected):
    assert is_named(Target.read(asked), rules(rule)) is expected


def test_what_is_no_host_and_port():
    names = ["", ".", ".a", "a..", "a..b", "*.a", "a b", "a\n", "a\0b", "a@b", "a/b", "\u212a"]
    names += ["::1", "[a]", "[fe80::1%lo]", "a" * 64, "a." * 127 + "a"]
    for text in [*(f"{name}:80" for name in names), "a", "a:", "a:0", "a:65536", "a:-1"]:
        with pytest.raises(ValueError):  # noqa: PT011
            Target.read(text)


def test_an_address_that_is_not_global_takes_the_flag_that_the_refusal_gives():
    for address in [*NOT_GLOBAL_V6, *(form for each in NOT_GLOBAL_V4 for form in forms_of(each))]:
        assert not may_connect(SITE, address, rules("example.com")), address
        words = shlex.split(explain_not_global(SITE, address))
        cure = words[words.index("--allow-host") + 1]
        assert may_connect(SITE, address, rules("example.com", cure))
        assert not may_connect(SITE, address, rules("example.com", cure.replace(":443", ":80")))
        assert not may_connect(SITE, address, rules(cure))


def test_a_global_address_needs_only_the_name():
    for address in [*forms_of("93.184.216.34"), "2606:2800:220:1::1"]:
        assert may_connect(SITE, address, rules("example.com")), address


def test_localhost_names_loopback_and_nothing_else():
    localhost = Target("localhost", 80)
    assert may_connect(localhost, "::1", rules("localhost"))
    assert not may_connect(localhost, "10.0.0.1", rules("localhost"))
    assert not may_connect(SITE, "127.0.0.1", rules("example.com", "localhost"))


def test_a_refusal_gives_the_flag():
    assert explain_unnamed(SITE) == (
        "the sandbox may not reach example.com:443; --allow-host example.com:443 would allow it"
    )


def test_loopback_is_reached_directly_unless_a_rule_names_it():
    variables = proxy_variables(3128, rules("example.com"))
    assert variables["http_proxy"] == variables["HTTPS_PROXY"] == "http://127.0.0.1:3128"
    assert (
        variables["no_proxy"] == variables["NO_PROXY"] == "localhost,127.0.0.1,::1,0.0.0.0,sandbox"
    )
    assert proxy_variables(3128, rules("127.0.0.1:80", "[::1]"))["no_proxy"].startswith(
        "localhost,0.0.0.0"
    )
