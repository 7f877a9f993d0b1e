"""Runs a command under another kernel, in QEMU. It sees this machine's files, and no network."""

import lzma
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
_UNPACKED = CHECKOUT / ".tools/emulator"  # By scripts/ensure-emulator.
_DRIVERS = "virtio_pci", "9pnet_virtio", "9p", "virtio_blk", "crc32c_generic", "ext4", "overlay"
_BOOTED, _BOOTS_WITHIN = "the emulator has booted", 120
_INIT = """#!/busybox sh
set -e
/busybox mkdir -p /bin /host /new /dev
/busybox --install -s /bin
for module in {modules}; do insmod /$module.ko; done
mount -t devtmpfs dev /dev
mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 host /host
mount --bind /host /new
mount -t ext4 /dev/vda /new/var/tmp
mount -t tmpfs tmpfs /new/tmp
chmod 1777 /new/var/tmp
mkdir -p /new{checkout} /dev/pts /dev/shm /dev/net
mount --bind /host{checkout} /new{checkout}
ln -s /proc/self/fd /dev/fd
mount --move /dev /new/dev
mount -t devpts devpts /new/dev/pts
mount -t tmpfs tmpfs /new/dev/shm
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
echo +memory +cpu > /new/sys/fs/cgroup/cgroup.subtree_control
ip link set lo up
echo {booted}
exec switch_root /new /bin/sh -c {command}
"""


def run_in_emulator(text, folder, timeout):
    """Returns what the console printed. The machine has cgroup v2, and `text` runs as root."""
    [kernel] = _UNPACKED.glob("boot/vmlinuz-*")
    subprocess.run(["/usr/sbin/mkfs.ext4", "-q", folder / "disk", "1G"], check=True)
    shared = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
    command = [_UNPACKED / "usr/bin/qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem"]
    command += ["-m", "1536", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]
    command += ["-L", _UNPACKED / "usr/share/qemu", "-L", _UNPACKED / "usr/share/seabios"]
    command += ["-kernel", kernel, "-initrd", _pack_initramfs(text, folder), "-serial", "stdio"]
    # The kernel panics as its first process exits, and that ends QEMU.
    command += ["-append", "console=ttyS0 loglevel=1 panic=-1 mitigations=off no_timer_check"]
    command += ["-virtfs", shared, "-drive", f"file={folder}/disk,format=raw,if=virtio"]
    libraries = _UNPACKED / "usr/lib/x86_64-linux-gnu"
    env = {"LD_LIBRARY_PATH": f"{libraries}:{_UNPACKED}/lib/x86_64-linux-gnu"}
    env |= {"QEMU_MODULE_DIR": libraries / "qemu"}
    console = folder / "console"
    # Under software emulation the kernel now and then hangs as it boots, before `text` has begun.
    for _ in range(2):
        with console.open("wb") as file:
            qemu = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        try:
            with suppress(subprocess.TimeoutExpired):
                qemu.wait(_BOOTS_WITHIN)
            if _BOOTED in console.read_text(errors="replace"):
                with suppress(subprocess.TimeoutExpired):
                    qemu.wait(timeout)
                break
        finally:
            qemu.kill()
            qemu.wait()
    return console.read_text(errors="replace")


def _pack_initramfs(text, folder):
    (root := folder / "initramfs").mkdir()
    busybox = shutil.copy(next(_UNPACKED.rglob("bin/busybox")), root)
    modules = {}
    for name in _DRIVERS:
        _add_module(name, modules)
    for name, content in modules.items():
        (root / f"{name}.ko").write_bytes(content)
    fields = {"checkout": shlex.quote(str(CHECKOUT)), "command": shlex.quote(text)}
    (root / "init").write_text(_INIT.format(modules=" ".join(modules), booted=_BOOTED, **fields))
    (root / "init").chmod(0o755)
    with open(packed := folder / "initramfs.cpio", "wb") as file:
        names = "\n".join(each.name for each in root.iterdir()).encode()
        command = [busybox, "cpio", "-o", "-H", "newc"]
        subprocess.run(command, input=names, stdout=file, cwd=root, check=True)
    return packed


def _add_module(name, modules):
    """After those that it needs. One that is built into the kernel has no file."""
    for path in () if name in modules else _UNPACKED.rglob(f"{name}.ko*"):
        content = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
        for needed in re.findall(r"[^,]+", re.search(rb"depends=([^\0]*)", content)[1].decode()):
            _add_module(needed, modules)
        modules[name] = content
