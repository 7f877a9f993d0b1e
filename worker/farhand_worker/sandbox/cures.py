"""Finds the programs that sandboxes need, and says what to do where something is missing."""

import os
import re
import shutil
import sys

from farhand_protocol.model.errors import FarhandError
from farhand_worker.process.commands import run_command
from farhand_worker.process.pool import KeeperPool

# From this one on, Linux counts processes for each user namespace.
_LEAST_LINUX = 5, 14
# Earlier bubblewraps follow an image's links out of the sandbox while they build it, and earlier
# buildahs cannot read here-documents. Each comes with a way to get a later one on any system.
_LEAST = {
    "bwrap": (
        (0, 12),
        "{tools} && git clone --depth 1 --branch v0.12.0 https://github.com/containers/bubblewrap"
        " && meson setup bubblewrap/build bubblewrap && sudo meson install -C bubblewrap/build",
    ),
    "buildah": (
        (1, 33),
        "sudo micromamba create -y -p /opt/buildah -c conda-forge buildah"
        " && sudo ln -s /opt/buildah/bin/buildah /usr/local/bin/",
    ),
}
# For apt and for dnf, where it is not the program's own name.
_PACKAGES = {
    "bwrap": ("bubblewrap", "bubblewrap"),
    "newuidmap": ("uidmap", "shadow-utils"),
    "nft": ("nftables", "nftables"),
    "tools": ("git gcc meson pkg-config libcap-dev", "git gcc meson libcap-devel"),
}

NO_TUN = (
    "it may not use /dev/net/tun; run `sudo chmod 666 /dev/net/tun`, "
    "or give its container that device"
)
NO_CGROUP = (
    "--cpus is not enforced, since the worker may make no cgroups; start it with `systemd-run "
    "--user --scope -p Delegate=yes`, or as root, or from a unit that has Delegate=yes"
)


def check_kernel() -> None:
    if sys.platform != "linux" or _version_in(os.uname().release) < _LEAST_LINUX:
        raise FarhandError("sandboxes need Linux 5.14 or later")


def find_programs(*names: str) -> list[str]:
    """Their real paths. Debian keeps some off an ordinary user's PATH."""
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
    found = {name: shutil.which(name, path=path) for name in names}
    if missing := [name for name in names if not found[name]]:
        are = "is" if len(missing) == 1 else "are"
        raise FarhandError(
            f"{' and '.join(missing)} {are} not on its PATH; run `{_install(*missing)}`"
        )
    return [os.path.realpath(each or "") for each in found.values()]


async def find_recent(name: str, pool: KeeperPool) -> str:
    """For a program of which only later versions will do."""
    [program], (least, cure) = find_programs(name), _LEAST[name]
    env = dict.fromkeys([b"HOME", b"XDG_CONFIG_HOME"], b"/")  # Without them buildah may not start.
    printed = (await run_command(pool, [program, "--version"], env)).decode(errors="replace")
    if (version := _version_in(printed)) < least:
        has, needs = (".".join(map(str, each)) for each in (version, least))
        cure = cure.format(tools=_install("tools"))
        raise FarhandError(f"{name} {has} is older than {needs}; run `{cure}`")
    return program


def _install(*programs: str) -> str:
    is_apt = bool(shutil.which("apt-get") or not shutil.which("dnf"))
    packages = (_PACKAGES.get(name, (name, name))[not is_apt] for name in programs)
    return f"sudo {'apt-get' if is_apt else 'dnf'} install -y {' '.join(packages)}"


def explain_refusal(error: Exception) -> str:
    """The cause of a failed trial, and its cure."""
    # Bubblewrap goes on to blame the kernel, also where it is a container that forbids this.
    cause = (
        (getattr(error, "strerror", None) or str(error))
        .partition(", likely because")[0]
        .rstrip(".")
    )
    return f"{cause}; {_find_cure()}"


def _find_cure() -> str:
    sysctl = None
    if _setting("kernel/apparmor_restrict_unprivileged_userns") == "1":
        sysctl = "set the sysctl kernel.apparmor_restrict_unprivileged_userns=0"
    elif _setting("kernel/unprivileged_userns_clone") == "0":
        sysctl = "set the sysctl kernel.unprivileged_userns_clone=1"
    if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
        options = "seccomp=unconfined, apparmor=unconfined and systempaths=unconfined"
        on_host = f", and on its host {sysctl}" if sysctl else ""
        return f"give its container the security options {options}{on_host}"
    general = "allow it user namespaces (the sysctl user.max_user_namespaces; RestrictNamespaces=)"
    return sysctl or general


def _setting(name: str) -> str | None:
    try:
        with open(f"/proc/sys/{name}") as file:
            return file.read().strip()
    except OSError:
        return None


def _version_in(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", text)[:2]))
