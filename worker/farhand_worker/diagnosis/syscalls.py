"""The blocking system calls, by the numbers that /proc/PID/syscall shows."""

import platform

# The number on x86-64, and in the table that arm64, RISC-V and LoongArch share.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "read": (0, 63),
    "readv": (19, 65),
    "recvfrom": (45, 207),
    "recvmsg": (47, 212),
    "recvmmsg": (299, 243),
    "accept": (43, 202),
    "accept4": (288, 242),
    "connect": (42, 203),
    "write": (1, 64),
    "writev": (20, 66),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendfile": (40, 71),
    "splice": (275, 76),
    "poll": (7, None),
    "ppoll": (271, 73),
    "select": (23, None),
    "pselect6": (270, 72),
    "epoll_wait": (232, None),
    "epoll_pwait": (281, 22),
    "epoll_pwait2": (441, 441),
    "nanosleep": (35, 101),
    "clock_nanosleep": (230, 115),
    "restart_syscall": (219, 128),
    "pause": (34, None),
    "rt_sigsuspend": (130, 133),
    "rt_sigtimedwait": (128, 137),
    "wait4": (61, 260),
    "waitid": (247, 95),
    "vfork": (58, None),
    "clone": (56, 220),
    "clone3": (435, 435),
    "futex": (202, 98),
    "flock": (73, 32),
    "fcntl": (72, 25),
    "semop": (65, 193),
    "semtimedop": (220, 192),
    "openat": (257, 56),
}
_COLUMN = {"x86_64": 0, "aarch64": 1, "riscv64": 1, "loongarch64": 1}.get(platform.machine())

NAMES = {} if _COLUMN is None else {row[_COLUMN]: name for name, row in _NUMBERS.items()}
