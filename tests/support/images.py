"""Small OCI images made of this machine's own programs, and a real registry on loopback."""

import base64
import fcntl
import functools
import gzip
import hashlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.support.waiting import until

PROGRAMS = ("sh", "bash", "cat", "ls", "sleep", "id", "env", "rm", "mkdir")
MORE_PROGRAMS = (*PROGRAMS, "chmod", "chown", "cp", "head", "mount", "mknod", "setpriv", "stat")
MORE_PROGRAMS += ("tail", "tar", "touch", "umount")
ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin", "FROM_IMAGE": "yes"}
MACHINE_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
MARKER = "/etc/image-marker"
WHITED_OUT = "/etc/removed"  # The first layer has it, and the second removes it.
USER, PASSWORD = "puller", "pull-pw"
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())

_BCRYPT_OF_PASSWORD = "$2b$04$BSoMT/O3HN0R8JduFkWpLeohx5EaKvyuAQCLOXRoRJIdJK0gQgmRa"
_OCI = "application/vnd.oci.image"
_TOOLS = Path(__file__).parents[2] / ".tools/sandbox/bin"


def entry(path, content=b"", mode=0o644, **fields):
    """One member of a layer. `fields` are those of a TarInfo."""
    member = tarfile.TarInfo(path.lstrip("/"))
    member.size, member.mode = len(content), mode
    for name, value in fields.items():
        setattr(member, name, value)
    return member, content


def folder_entry(path, mode=0o755):
    return entry(path, mode=mode, type=tarfile.DIRTYPE)


def link_entry(path, target):
    return entry(path, type=tarfile.SYMTYPE, linkname=str(target))


def accounts():
    """Entries that add the user `agent` (1000), who is also in the group `staff` (50)."""
    users = b"root:x:0:0:root:/root:/bin/sh\nagent:x:1000:1000::/home/agent:/bin/sh\n"
    return [
        entry("/etc/passwd", users),
        entry("/etc/group", b"root:x:0:\nstaff:x:50:agent\nagent:x:1000:\n"),
        folder_entry("/home"),
        entry("/home/agent", mode=0o700, type=tarfile.DIRTYPE, uid=1000, gid=1000),
    ]


def build_layout(
    folder, tag="latest", *, marker="one", env=ENV, programs=PROGRAMS, extra=(), **settings
):
    """Write an image of two layers, in place of any that was there, and return its `oci:` name.

    `programs` go to /bin. MARKER holds `marker` and a newline. `extra` is more entries.
    `settings` are more of its configuration, such as `User`.
    """
    top = [entry("/etc/.wh.removed"), entry(MARKER, f"{marker}\n".encode()), *extra]
    layers = [base_layer(tuple(programs)), _layer(top)]
    return _write_layout(Path(folder), tag, layers, env, settings)


def machine_layout():
    """The `oci:` name of the Debian image that scripts/build-machine-image makes."""
    root = machine_root()
    with open(root.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not ((folder := root.with_suffix(".oci")) / "index.json").exists():
            layer = root.read_bytes()
            _write_layout(folder, "latest", [(_digest(layer), layer)], MACHINE_ENV, {}, "tar")
    return f"oci:{folder}:latest"


@functools.cache
def machine_root():
    script = Path(__file__).parents[2] / "scripts/build-machine-image"
    return Path(subprocess.check_output([script], text=True).strip())


def _write_layout(folder, tag, layers, env, settings, packing="tar+gzip"):
    (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    config = {
        "os": "linux",
        "architecture": ARCHITECTURE,
        "config": {"Env": [f"{name}={value}" for name, value in env.items()], **settings},
        "rootfs": {"type": "layers", "diff_ids": [digest for digest, _ in layers]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_OCI}.manifest.v1+json",
        "config": _store(folder, "config.v1+json", json.dumps(config).encode()),
        "layers": [_store(folder, f"layer.v1.{packing}", packed) for _, packed in layers],
    }
    _name(folder, tag, _store(folder, "manifest.v1+json", json.dumps(manifest).encode()))
    return f"oci:{folder}:{tag}"


def make_multi_platform(folder, tag="latest"):
    """Put the layout's image behind an index of platforms, as most public images are."""
    [image] = json.loads((folder / "index.json").read_text())["manifests"]
    del image["annotations"]
    index = {
        "schemaVersion": 2,
        "mediaType": f"{_OCI}.index.v1+json",
        "manifests": [image | {"platform": {"os": "linux", "architecture": ARCHITECTURE}}],
    }
    _name(folder, tag, _store(folder, "index.v1+json", json.dumps(index).encode()))


class Registry:
    """docker-registry over plain HTTP. If it is `private`, it wants USER and PASSWORD."""

    def __init__(self, folder, *, private=False):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._log = self.folder / "registry.log"
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(self.folder / "data")}},
            "http": {"addr": "127.0.0.1:0"},
        }
        if private:
            (passwords := self.folder / "htpasswd").write_text(f"{USER}:{_BCRYPT_OF_PASSWORD}\n")
            config["auth"] = {"htpasswd": {"realm": "tests", "path": str(passwords)}}
        (self.folder / "config.yml").write_text(json.dumps(config))
        program = shutil.which("docker-registry") or _TOOLS / "docker-registry"
        with self._log.open("wb") as log:
            # It takes every REGISTRY_ variable for a setting, so it gets none.
            self.process = subprocess.Popen(
                [program, "serve", self.folder / "config.yml"], env={}, stdout=log, stderr=log
            )
        try:
            self.host = until(self._listening_on, "the registry to listen")
        except BaseException:
            self.stop()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        return self._log.read_text()

    def push(self, layout, name, *flags):
        """Copy what `build_layout` returned to NAME[:TAG], and return the name to pull."""
        ref = f"{self.host}/{name}"
        copy = ["skopeo", "--insecure-policy", "copy", "--quiet", "--dest-tls-verify=false", *flags]
        login = f"--dest-creds={USER}:{PASSWORD}"
        subprocess.run([*copy, login, layout, f"docker://{ref}"], check=True)
        return ref

    def write_login(self, path, password=PASSWORD):
        """A file for REGISTRY_AUTH_FILE, or for ~/.docker/config.json. Returns its path."""
        login = base64.b64encode(f"{USER}:{password}".encode()).decode()
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(json.dumps({"auths": {self.host: {"auth": login}}}))
        return os.fspath(path)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _listening_on(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"listening on (127\.0\.0\.1:\d+)\D", self.log)
        return found and found[1]


@functools.cache
def base_layer(programs):
    files = {f"/bin/{name}": shutil.which(name, path=os.defpath) for name in programs}
    if files:
        listed = subprocess.run(["ldd", *files.values()], capture_output=True, text=True).stdout
        files |= {path: path for path in re.findall(r"(/\S+) \(0x", listed)}
    return _layer(
        [
            *(folder_entry(name) for name in ("bin", "dev", "etc", "proc", "root", "usr")),
            folder_entry("tmp", 0o1777),
            link_entry("/usr/bin", "../bin"),
            entry("/etc/passwd", b"root:x:0:0:root:/root:/bin/sh\n"),
            entry("/etc/group", b"root:x:0:\n"),
            entry(WHITED_OUT, b"the second layer removes this\n"),
            *(entry(path, Path(source).read_bytes(), 0o755) for path, source in files.items()),
        ]
    )


def _layer(entries):
    """Its digest before compression, and its compressed bytes."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for member, content in entries:
            archive.addfile(member, io.BytesIO(content))
    return _digest(buffer.getvalue()), gzip.compress(buffer.getvalue(), 1, mtime=0)


def _digest(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def _store(folder, kind, content):
    digest = _digest(content)
    (folder / "blobs" / digest.replace(":", "/")).write_bytes(content)
    return {"mediaType": f"{_OCI}.{kind}", "digest": digest, "size": len(content)}


def _name(folder, tag, descriptor):
    named = descriptor | {"annotations": {"org.opencontainers.image.ref.name": tag}}
    (folder / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [named]}))
