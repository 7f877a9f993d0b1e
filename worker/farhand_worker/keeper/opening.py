"""Opens a sandbox. It changes the namespaces of the overseer that runs it, which then exits.

The outer user namespace owns the sandbox's mounts and network. Jobs run in an inner one, so no
capability of theirs applies to either, and the worker's own user is not among their ids.

Bubblewrap is told to wait just before it would run a command, and is never told to go on. So
nothing of an image runs as the first process, and all ends when the worker's pipe closes.
"""

import errno
import fcntl
import os
import resource
import signal
import socket
import struct
import subprocess
import time
from contextlib import suppress
from typing import IO, Any, NamedTuple

from farhand_worker.keeper import syscalls
from farhand_worker.keeper.entering import MOST_PROCESSES, lower_limit
from farhand_worker.keeper.linux import capabilities, is_alive
from farhand_worker.keeper.syscalls import NO_DEVICES, NO_EXEC, NO_SUID, READ_ONLY, write_setting

# While it waits it has the machine's /proc open. Linux lets a job look into a process of its own
# user only if the job has all of that one's capabilities, so it keeps one that is of no use.
_KEPT_CAPABILITY, _KEPT_MASK = "CAP_WAKE_ALARM", 1 << 35
_OPTIONS = [
    *("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup", "--as-pid-1"),
    *("--cap-drop", "ALL", "--cap-add", _KEPT_CAPABILITY),
]
_NO_COMMAND = "/proc/nothing"
_LOOK_EVERY = 0.0002
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP.
_MS_RELATIME, _MS_STRICTATIME = 1 << 21, 1 << 24


class Overlay(NamedTuple):
    """It is mounted on `upper`, and /sys on `work`, for bubblewrap to bind them from there."""

    lower: list[str]  # The topmost first.
    upper: str
    work: str
    is_throwaway: bool  # So it need never be written to disk.


class Opening(NamedTuple):
    program: str
    arguments: list[str | int]  # A number stands for that one of the descriptors.
    uid_map: str  # Of the inner user namespace, as is the next.
    gid_map: str
    owner: int  # Linux counts a namespace's processes under this outer uid.
    hides_cgroups: bool  # The jobs' user owns the worker's cgroups, and must not mount them.
    has_own_network: bool
    overlay: tuple[list[str], str, str, bool] | None
    suid_mounts: list[str]  # Where set-uid programs work.
    gateway: list[str] | None  # The command that connects its network, and then the firewall's.
    firewall: list[str] | None


def open_sandbox(descriptors: list[int], fields: tuple[Any, ...]) -> tuple[list[int], list[int]]:
    """Returns the pids that stay, its first process first, and its /dev, /dev/pts and /dev/shm.

    All of those processes end when the first of the `descriptors` has no writer left.
    """
    opening, hold = Opening._make(fields), descriptors[0]
    users, network = _make_namespaces(opening)
    gateway = _Gateway(opening.gateway, network, hold) if opening.gateway else None
    if opening.has_own_network:
        _set_up_network(network, opening)
    firewall = _start(opening.firewall) if opening.firewall else None
    if opening.overlay:
        _mount_root(Overlay._make(opening.overlay))
    holder = _start_bubblewrap(opening, descriptors, users)
    if firewall and firewall.wait():
        raise _complaint(firewall)
    staying = [holder, gateway.wait_until_ready()] if gateway else [holder]
    syscalls.setns(os.pidfd_open(holder), syscalls.MOUNTS)
    for path in opening.suid_mounts:
        with suppress(PermissionError):  # The worker's own disk is mounted so.
            syscalls.change_mount(path, clear=NO_SUID)
    return staying, [os.open(path, os.O_PATH) for path in ("/dev", "/dev/pts", "/dev/shm")]


def _make_namespaces(opening: Opening) -> tuple[int, int]:
    """Descriptors of the inner user namespace, and of the network that the sandbox is to have."""
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        try:
            ours.close()
            if opening.has_own_network:
                syscalls.unshare(syscalls.NETWORK)
            # The maker's limit holds for all of the new namespace's users together.
            lower_limit(resource.RLIMIT_NPROC, MOST_PROCESSES)
            os.setresuid(*[opening.owner] * 3)
            syscalls.unshare(syscalls.USERS)
            syscalls.prctl(syscalls.PR_SET_DUMPABLE, 1)  # Or its parent may not write its maps.
            if opening.hides_cgroups:
                write_setting("/proc/sys/user/max_cgroup_namespaces", "0")
            theirs.send(b"\0")
            theirs.recv(1)
        except OSError as error:
            theirs.send(bytes([error.errno or errno.EIO]))
        finally:
            os._exit(0)
    theirs.close()
    with ours:
        if number := (ours.recv(1) or bytes([errno.ESRCH]))[0]:
            raise OSError(number, f"it cannot make namespaces: {os.strerror(number)}")
        write_setting(f"/proc/{child}/uid_map", opening.uid_map)
        write_setting(f"/proc/{child}/gid_map", opening.gid_map)
        users, network = (os.open(f"/proc/{child}/ns/{it}", os.O_RDONLY) for it in ("user", "net"))
        return users, network


def _set_up_network(network: int, opening: Opening) -> None:
    """As in Docker, any user may listen on any port, and use `ping`."""
    syscalls.setns(network, syscalls.NETWORK)
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    highest_group = int(opening.gid_map.split()[2]) - 1
    write_setting("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
    with suppress(OSError):  # A worker's groups may not be in order outside.
        write_setting("/proc/sys/net/ipv4/ping_group_range", f"0 {highest_group}")


def _mount_root(overlay: Overlay) -> None:
    syscalls.unshare(syscalls.MOUNTS)
    # By descriptor, since a comma or a colon in a path would be read as a separator.
    folders = *overlay.lower, overlay.upper, overlay.work
    *lower, upper, work = (f"/proc/self/fd/{os.open(each, os.O_PATH)}" for each in folders)
    options = f"lowerdir={':'.join(lower)},upperdir={upper},workdir={work},userxattr"
    try:
        syscalls.mount("overlay", overlay.upper, 0, options + ",volatile" * overlay.is_throwaway)
    except OSError as error:
        cause = f"its --data folder cannot hold an overlay: {error.strerror}"
        raise OSError(error.errno, cause) from None
    # A new /sys must have the same flags for access times as the machine's.
    flags = os.statvfs("/sys").f_flag
    times = flags & (os.ST_NOATIME | os.ST_NODIRATIME)
    if not flags & os.ST_NOATIME:
        times |= _MS_RELATIME if flags & os.ST_RELATIME else _MS_STRICTATIME
    try:
        syscalls.mount("sysfs", overlay.work, READ_ONLY | NO_SUID | NO_DEVICES | NO_EXEC | times)
    except PermissionError:  # It has the worker's network, so it gets the worker's /sys.
        syscalls.attach_mount(syscalls.clone_mount("/sys"), overlay.work)


def _start_bubblewrap(opening: Opening, descriptors: list[int], users: int) -> int:
    """Returns the pid of the sandbox's first process, once that is ready."""
    info, their_info = os.pipe()
    own = "--info-fd", their_info, "--block-fd", descriptors[0], "--userns2", users
    given = (descriptors[it] if isinstance(it, int) else it for it in opening.arguments)
    command = [opening.program, *_OPTIONS, *map(str, (*own, *given)), "--", _NO_COMMAND]
    # With `info`, or a SIGPIPE there could leave its child waiting for it for ever.
    bubblewrap = _start(command, *descriptors, their_info, info, users)
    os.close(their_info)
    with open(info, "rb") as file:
        if not (words := file.read().partition(b'"child-pid":')[2].replace(b",", b" ").split()):
            raise _complaint(bubblewrap)
    holder = int(words[0])
    # It gives up its capabilities last of all, and sends no word of that.
    while capabilities(holder) != _KEPT_MASK:
        if bubblewrap.poll() is not None or not is_alive(holder):
            raise _complaint(bubblewrap)
        time.sleep(_LOOK_EVERY)
    # The outer process only waits, and would keep the overlay mounted for longer than the sandbox.
    os.kill(bubblewrap.pid, signal.SIGKILL)
    return holder


class _Gateway:
    """slirp4netns, which makes the sandbox's connections from the worker's network."""

    def __init__(self, command: list[str], network: int, hold: int) -> None:
        self._ready, their_ready = os.pipe()
        own = f"--ready-fd={their_ready}", f"--exit-fd={hold}", "--netns-type=path"
        command = [*command, *own, f"/proc/self/fd/{network}", "tap0"]
        self._process = _start(command, their_ready, hold, network)
        os.close(their_ready)

    def wait_until_ready(self) -> int:
        if not os.read(self._ready, 1):
            raise _complaint(self._process)
        return self._process.pid


def _start(command: list[str], *descriptors: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        env={},
        umask=0o022,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        pass_fds=descriptors,
        start_new_session=True,
    )


def _complaint(process: subprocess.Popen[bytes]) -> OSError:
    errors: IO[bytes] = process.stderr  # type: ignore[assignment]
    said = " ".join(errors.read(4096).decode(errors="replace").split())
    return OSError(errno.EPERM, said or f"{process.args[0]!s} ended")  # type: ignore[index]
