"""What a sandbox sees of the worker's files, as bubblewrap's arguments."""

import os
import stat
from collections.abc import Mapping, Sequence
from functools import cache
from glob import glob
from pathlib import Path

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import Mount, Network
from farhand_worker.keeper.opening import Overlay
from farhand_worker.sandbox.network.public import RESOLVER
from farhand_worker.sandbox.places import HOME, HOST_NAME

_PROGRAMS = "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"
# Named one by one, since the rest of /etc may hold passwords that the jobs' user can read.
_SETTINGS = (
    *("alternatives", "ld.so.cache", "localtime", "os-release", "debian_version", "mime.types"),
    *("protocols", "services", "terminfo", "fonts", "locale.alias", "timezone", "nsswitch.conf"),
    # What compilers, interpreters and build tools read there, or link to from /usr.
    *("java-*", "java", "python3*", "perl", "maven/m2.conf", "maven/logging", "groovy", "R"),
    *("php", "mono", "tcltk", "texmf", "groff", "ghostscript", "ImageMagick-*", "xml", "sgml"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates/extracted"),
    *("pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "crypto-policies"),
)
_HOSTS = (
    f"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.0.1\t{HOST_NAME}\n"
)


class Layout:
    """`hidden` are the worker's own paths, which stay covered even below a mount."""

    def __init__(self, hidden: Sequence[str], network: Network | None = None) -> None:
        self.network = network
        self.overlay: Overlay | None = None
        self.is_root_writable = False
        self.suid_mounts: list[str] = []
        self.arguments: list[str | int] = ["--hostname", HOST_NAME]  # See `Opening`.
        self.descriptors: list[int] = []
        paths = set(map(Path, hidden))  # A cover is read-only, so none can be put in another.
        self._hidden = sorted(each for each in paths if paths.isdisjoint(each.parents))

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    def use_workers_programs(self, uid: int, gid: int) -> None:
        for arguments in _system_files():
            self._add(*arguments)
        for folder in _PROGRAMS:
            if not os.path.islink(folder):
                self._cover_hidden(folder, folder)
        self.add_text("/etc/passwd", f"sandbox:x:{uid}:{gid}::{HOME}:/bin/sh\n")
        self.add_text("/etc/group", f"sandbox:x:{gid}:\n")
        self._add_common()

    def use_image(self, overlay: Overlay, cgroups: Mapping[str, Path]) -> None:
        """`cgroups` are its own, by where they are shown. Runtimes read their limits there."""
        self.overlay, self.is_root_writable = overlay, True
        self.suid_mounts.append("/")
        self.arguments += ["--bind", overlay.upper, "/", "--ro-bind", overlay.work, "/sys"]
        self.arguments += ["--tmpfs", "/sys/fs/cgroup"]
        for target, source in cgroups.items():
            self.arguments += ["--ro-bind", str(source), target]
        self.arguments += ["--remount-ro", "/sys/fs/cgroup"]
        self._add_common()
        self.arguments += ["--mqueue", "/dev/mqueue"]
        self.add_text("/etc/hostname", f"{HOST_NAME}\n")

    def bind(self, source: Path, target: str, *, writable: bool = True) -> None:
        """Only for a source whose parents no job can change."""
        self._add("--bind" if writable else "--ro-bind", str(source), target)

    def bind_jobs_folder(self, source: Path, target: str) -> None:
        """A git hook, say, may have put a link in its place."""
        try:
            descriptor = self._open(source, os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as error:
            raise FarhandError(f"its folder {source} cannot be used: {error.strerror}") from None
        self._add("--bind-fd", self._place_of(descriptor), target)
        self.suid_mounts.append(target)
        if target == "/etc":
            self._add_network_files()

    def mount(self, mount: Mount) -> str:
        """Returns the source without its links."""
        try:
            descriptor = self._open(mount.path)
        except OSError as error:
            raise FarhandError(f"--mount {mount.path}: {error.strerror} on the worker") from None
        real = os.readlink(f"/proc/self/fd/{descriptor}")
        if any(Path(real).is_relative_to(each) for each in self._hidden):
            raise FarhandError(f"--mount {mount.path}: that belongs to the worker itself")
        if stat.S_ISCHR(os.fstat(descriptor).st_mode):
            os.close(self.descriptors.pop())
            self._add("--dev-bind", real, mount.path)
        else:
            option = "--bind-fd" if mount.is_writable else "--ro-bind-fd"
            self._add(option, self._place_of(descriptor), mount.path)
            self._cover_hidden(real, mount.path)
        return real

    def check_holds_nothing_hidden(self, mount: Mount, real: str) -> None:
        """A job could rename a folder above a cover, and so lay bare what the next job sees."""
        for path in self._hidden:
            if path.is_relative_to(real):
                raise FarhandError(
                    f"--mount {mount.path}:rw: it holds {path}, which belongs to the worker "
                    "itself; mount it read-only, or name a folder beside that"
                )

    def finish(self) -> None:
        if not self.overlay:
            self.arguments += ["--remount-ro", "/dev"]
        if not self.is_root_writable:
            self.arguments += ["--remount-ro", "/"]

    def add_text(self, target: str, text: str) -> None:
        self.descriptors.append(descriptor := os.memfd_create("text"))
        os.pwrite(descriptor, text.encode(), 0)
        option = "--bind-data" if self.overlay else "--file"
        self._add("--perms", "0644", option, self._place_of(descriptor), target)

    def _place_of(self, descriptor: int) -> int:
        return self.descriptors.index(descriptor) + 1  # The holder's own comes first.

    def _add(self, *arguments: str | int) -> None:
        """The last is a target. Bubblewrap would make its parents closed to the jobs' user."""
        for parent in reversed(Path(str(arguments[-1])).parents[:-1]):
            self.arguments += ["--dir", str(parent)]
        self.arguments += arguments

    def _add_common(self) -> None:
        self.arguments += ["--proc", "/proc", "--dev", "/dev"]
        self.arguments += ["--perms", "1777", "--tmpfs", "/dev/shm"]
        self._add_network_files()

    def _add_network_files(self) -> None:
        if self.network == "host":
            for path in ("/etc/hosts", "/etc/resolv.conf"):
                self._add("--ro-bind-try", path, path)
        else:
            self.add_text("/etc/hosts", _HOSTS)
        if self.network == "public":
            self.add_text("/etc/resolv.conf", f"nameserver {RESOLVER}\n")

    def _open(self, path: str | Path, flags: int = 0) -> int:
        self.descriptors.append(descriptor := os.open(path, os.O_PATH | flags))
        return descriptor

    def _cover_hidden(self, source: str, target: str) -> None:
        for path in self._hidden:
            if path.is_relative_to(source) and path.exists():
                place = str(target / path.relative_to(source))
                if path.is_dir():
                    self.arguments += ["--tmpfs", place, "--remount-ro", place]
                else:
                    self.arguments += ["--ro-bind", os.devnull, place]


@cache
def _system_files() -> list[tuple[str, str, str]]:
    settings = sorted(path for pattern in _SETTINGS for path in glob(f"/etc/{pattern}"))
    found = []
    for path in filter(os.path.exists, [*_PROGRAMS, *settings]):
        # Each mount costs time, and a link into /usr needs none.
        if (real := os.path.realpath(path)) != path and real.startswith("/usr/"):
            found.append(("--symlink", real, path))
        else:
            found.append(("--ro-bind-try", path, path))  # An upgrade may remove it.
    return found
