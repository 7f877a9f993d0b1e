"""Changes folders at random, and describes them as a job sees them.

It is also a job's program, as the text of `python -c`, so it imports little. Its argument is a
dictionary with the `roots`, a `seed` and a `count` of changes.
"""

import errno
import os
import random
import stat
import struct
import sys
import zlib
from contextlib import contextmanager, suppress

NOISE = "noise"  # A folder that a background process keeps changing. It is not described.
# Few, so that changes meet. Git ignores the first two.
NAMES = ("build", "x.o", "a", "b", "c", "d")
ODD_NAMES = ("new\nline", "-rf", "sp ace", "\udcff\udcfe", "é" * 120, ".wh.a", "*", "a.lock", "a\\")
OPEN_MODES = (0o755, 0o700, 0o750, 0o4755, 0o2775, 0o1777)
CLOSED_MODES = (0o000, 0o444, 0o555, 0o311, 0o600)
TIMES = (0, -1_500_000_001, 1_234_567_890_123_456_789, 2**33 * 10**9 + 1)
_ATTRIBUTES = "user.", "system.posix_acl_"
# The owner may do all, the group may read and enter, and others nothing.
_ACL = struct.pack("<I" + "HHi" * 4, 2, 1, 7, -1, 4, 5, -1, 16, 7, -1, 32, 0, -1)
_REFUSALS = {errno.EACCES, errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.ENOENT, errno.ENOTDIR}
_REFUSALS |= {errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR, errno.EXDEV, errno.ELOOP}


def describe(root):
    """By their paths in `root`, a dictionary of facts for each entry."""
    tree, first_names = {}, {}

    def visit(name):
        found = os.lstat(path := f"{root}/{name}")
        facts = tree[name] = {"mode": stat.filemode(found.st_mode), "time": found.st_mtime_ns}
        # Without a range of users, the jobs' own takes the place of the source's.
        ids = zip(found[4:6], (os.geteuid(), os.getegid()), strict=True)
        facts["owner"] = tuple(0 if it == own else it for it, own in ids)
        if not stat.S_ISDIR(found.st_mode):
            facts["same_as"] = first_names.setdefault((found.st_dev, found.st_ino), name)
        if stat.S_ISLNK(found.st_mode):
            facts["target"] = os.readlink(path)
        elif stat.S_ISREG(found.st_mode):
            with _opened(path, os.R_OK), open(path, "rb") as file:
                facts["content"] = found.st_size, zlib.crc32(file.read())
                facts["attributes"] = _attributes(path)
        elif stat.S_ISDIR(found.st_mode):
            with _opened(path, os.R_OK | os.X_OK):
                facts["attributes"] = _attributes(path)
                for each in sorted(set(os.listdir(path)) - {NOISE}):
                    visit(f"{name}/{each}")

    visit(".")
    return tree


def differences(expected, found, ignored=()):
    """Between two descriptions of several roots, without the `ignored` facts."""
    lines = []
    for root in sorted(expected.keys() | found.keys()):
        ours, theirs = expected.get(root, {}), found.get(root, {})
        for name in sorted(ours.keys() | theirs.keys()):
            if name not in ours or name not in theirs:
                lines.append(f"{root}: {name!r} is {'missing' if name in ours else 'extra'}")
                continue
            for fact, value in ours[name].items():
                if fact not in ignored and (other := theirs[name].get(fact)) != value:
                    lines.append(f"{root}: {name!r} has the {fact} {other!r}, not {value!r}")
    return lines


class Changer:
    """A change that the system refuses is skipped, since only the result is compared."""

    def __init__(self, root, chance, *, owners=False, modes=OPEN_MODES + CLOSED_MODES, large=0):
        self._root, self._chance, self._modes, self._large = root, chance, modes, large
        self._changes = [self._write] * 4 + [self._make_folder, self._rename] * 3
        self._changes += [self._edit_unseen, self._append, self._delete, self._make_again]
        self._changes += [self._swap, self._symlink, self._link, self._link, self._fifo]
        self._changes += [self._sparse, self._chmod, self._chmod, self._touch, self._attribute]
        self._changes += [self._carry_over, self._acl] + [self._chown] * owners

    def change(self, count):
        for _ in range(count):
            try:
                self._chance.choice(self._changes)()
            except OSError as error:
                if error.errno not in _REFUSALS:
                    raise

    def _pick(self, *kinds, or_root=False):
        paths, pending = [self._root] * or_root, [self._root]
        while pending:
            with suppress(PermissionError):
                for name in sorted(set(os.listdir(folder := pending.pop())) - {NOISE, ".git"}):
                    kind = stat.S_IFMT(os.lstat(path := f"{folder}/{name}").st_mode)
                    paths += [path] * (not kinds or kind in kinds)
                    pending += [path] * (kind == stat.S_IFDIR)
        if not paths:
            raise OSError(errno.ENOENT, "there is none")
        return self._chance.choice(paths)

    def _new(self):
        folder = self._pick(stat.S_IFDIR, or_root=True)
        folder = self._root if len(folder) > 400 else folder
        names = ODD_NAMES if self._chance.random() < 0.15 else NAMES
        return f"{folder}/{self._chance.choice(names)}"

    def _vacant(self):
        if not os.path.isdir(path := self._new()) or os.path.islink(path):
            _remove(path)
        return path

    def _write(self, path=None):
        size = self._chance.choice([0, 5, 5, 512, 3000, self._large])
        with open(path or self._vacant(), "xb") as file:
            file.write(self._chance.randbytes(size))

    def _make_folder(self, path=None):
        os.mkdir(path := path or self._new())
        self._write(f"{path}/{self._chance.choice(NAMES)}")

    def _rename(self):
        _move(self._pick(*self._chance.choice([(), (stat.S_IFDIR,)])), self._vacant())

    def _edit_unseen(self):
        before = os.stat(path := self._pick(stat.S_IFREG))
        with open(path, "r+b") as file:
            file.write(self._chance.randbytes(min(before.st_size, 4)))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def _append(self):
        with open(self._pick(stat.S_IFREG), "ab") as file:
            file.write(b"more")

    def _delete(self):
        _remove(self._pick())

    def _make_again(self):
        _remove(path := self._pick(stat.S_IFDIR))
        self._make_folder(path)

    def _carry_over(self):
        """Make a folder again, and keep a folder of it whose files stay untouched."""
        if (parent := os.path.dirname(inner := self._pick(stat.S_IFDIR))) != self._root:
            _remove(aside := f"{self._root}/aside")
            _move(inner, aside)
            _remove(parent)
            os.mkdir(parent)
            _move(aside, inner)

    def _swap(self):
        _remove(path := self._pick())
        self._chance.choice([self._write, self._make_folder, self._symlink])(path)

    def _symlink(self, path=None):
        target = self._chance.choice([*NAMES, "..", "/etc", "../a", "far/" * 40, "\udcff"])
        os.symlink(target, path or self._vacant())

    def _link(self):
        path = self._pick(*self._chance.choice([[stat.S_IFREG], [stat.S_IFLNK, stat.S_IFIFO]]))
        if os.lstat(path).st_mode & stat.S_IRUSR:  # See `_chmod`.
            os.link(path, self._vacant(), follow_symlinks=False)

    def _fifo(self):
        os.mkfifo(self._vacant())

    def _sparse(self):
        with open(self._vacant(), "xb") as file:
            for _ in range(self._chance.randrange(3)):
                file.seek(self._chance.randrange(600_000))
                file.write(b"island")
            file.truncate(self._chance.choice([None, 700_001]))

    def _chmod(self):
        path = self._pick(stat.S_IFREG, stat.S_IFDIR, stat.S_IFIFO, or_root=True)
        # To describe a closed file is to change its mode, which parts hard links on an overlay.
        is_linked = not os.path.isdir(path) and os.stat(path).st_nlink > 1
        modes = (*OPEN_MODES, 0o555) if is_linked or path == self._root else self._modes
        os.chmod(path, self._chance.choice(modes))

    def _chown(self):
        ids = (self._chance.choice([0, 50, 1000]) for _ in range(2))
        os.chown(self._pick(), *ids, follow_symlinks=False)

    def _touch(self):
        os.utime(self._pick(), ns=(0, self._chance.choice(TIMES)), follow_symlinks=False)

    def _attribute(self):
        path = self._pick(stat.S_IFREG, stat.S_IFDIR, or_root=True)
        if (name := self._chance.choice(["user.a", "user.b=é %"])) in os.listxattr(path):
            os.removexattr(path, name)
        else:
            os.setxattr(path, name, self._chance.choice([b"", b"\0\n\xff"]))

    def _acl(self):
        os.setxattr(self._pick(stat.S_IFDIR), "system.posix_acl_default", _ACL)


@contextmanager
def _opened(path, rights):
    if os.access(path, rights):
        yield
        return
    os.chmod(path, (mode := stat.S_IMODE(os.stat(path).st_mode)) | 0o500)
    try:
        yield
    finally:
        os.chmod(path, mode)


def _attributes(path):
    """An ACL for access repeats the mode, which `_opened` changes, so it is only noted."""
    names = sorted(it for it in os.listxattr(path) if it.startswith(_ATTRIBUTES))
    return {it: it.endswith("_access") or os.getxattr(path, it) for it in names}


def _remove(path):
    if os.path.isdir(path) and not os.path.islink(path):
        os.chmod(path, 0o700)
        for name in os.listdir(path):
            _remove(f"{path}/{name}")
        os.rmdir(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _move(path, target):
    try:
        os.rename(path, target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # An overlay does not rename a folder of its image.
            raise
        os.spawnlp(os.P_WAIT, "mv", "mv", "-fT", path, target)


def _main(roots, seed, count, **options):
    def look():
        tree = {root: describe(os.path.expanduser(root)) for root in roots}
        return tree | {"its shell": {"pwd": {"path": os.getcwd()}}}

    before, chance = look(), random.Random(seed)
    for root in roots:
        if chance.random() < 0.7:
            Changer(os.path.expanduser(root), chance, **options).change(count)
    print(ascii((before, look() if count else before)))


if __name__ == "__main__":
    _main(**eval(sys.argv[1]))
