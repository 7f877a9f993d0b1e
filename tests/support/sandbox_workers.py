"""The kinds of worker that sandboxes differ on.

`root` is root. `user` is unprivileged, with a range of uids, /dev/net/tun and cgroups of its own.
`bare` is unprivileged, and has none of those.
"""

import os
import tempfile
import uuid
from pathlib import Path

from farhand_worker.config.machine import own_cgroups
from farhand_worker.keeper.folders import remove_folder
from tests.support.namespaces import AS_TESTER, TESTER, in_namespace, open_python_to_all
from tests.support.waiting import until

FIRST_SUBORDINATE = 3_000_000
WITH_ROOT = ["root", "user"] if os.geteuid() == 0 else ["user"]
KINDS = [*WITH_ROOT, "bare"] if os.geteuid() == 0 else WITH_ROOT
# `tail` keeps the whole of a line. The pipe stays open, since a `bare` worker polls memory and
# would miss a brief peak.
HOG = "{ head -c 200M /dev/zero; exec sleep 300; } | tail"


def start_worker(cluster, kind, *options, data=None, env=None, script="", prefix=(), url=None):
    """`script` is shell text for the worker's own mount namespace."""
    home = Path(tempfile.mkdtemp(prefix="farhand-worker-", dir="/var/tmp"))
    cluster.callback(remove_folder, str(home))
    data = data or home / "data"
    data.mkdir(exist_ok=True)
    prefix = list(prefix)
    if os.geteuid() == 0 and kind != "root":
        for folder in (home, data):
            os.chown(folder, TESTER, TESTER)
        script += "\n" + open_python_to_all() + (_equip(cluster, home) if kind == "user" else "")
        prefix += in_namespace(script) + AS_TESTER
    elif script:
        prefix += in_namespace(script)
    env = {"HOME": str(home), "XDG_STATE_HOME": str(home / "state")} | (env or {})
    worker = cluster.worker(
        "--data", data, "--workdir", "/", *options, prefix=prefix, env=env, url=url
    )
    worker.data = data
    return worker


def _equip(cluster, home):
    """Shell text that gives the tester what an administrator would."""
    (etc := home / "etc").mkdir()
    account = f"tester:x:{TESTER}:{TESTER}::{home}:/bin/sh\n"
    (etc / "passwd").write_text(Path("/etc/passwd").read_text() + account)
    for name in ("subuid", "subgid"):
        (etc / name).write_text(f"tester:{FIRST_SUBORDINATE}:65536\n")
    lines = [f"mount --bind {path} /etc/{path.name}" for path in etc.iterdir()]
    lines += ["mount -t tmpfs -o mode=755 tmpfs /dev/net", "mknod -m 666 /dev/net/tun c 10 200"]
    for group in _make_cgroups(cluster):
        lines += [f"chown -R {TESTER}:{TESTER} {group}", f"echo $$ > {group}/cgroup.procs"]
    return "\n".join(lines)


def _make_cgroups(cluster):
    name = f"farhand-test-{uuid.uuid4().hex[:12]}"
    found = [each for controller in ("memory", "cpu") for each in own_cgroups(controller)]
    # In version 2 it lies beside the tests' own group, since that one has processes.
    groups = {each.mount / each.inner / name for each in found if each.version == 1} or {
        (each.mount / each.inner.parent / name) for each in found
    }
    for group in groups:
        group.mkdir()
        cluster.callback(_remove_cgroup, group)
    return groups


def _remove_cgroup(group):
    until(lambda: remove_folder(str(group)) or not group.exists(), f"{group} to be empty")
