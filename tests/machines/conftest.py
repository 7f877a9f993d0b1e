"""Tests that need a whole Debian image, Docker beside it, or another kernel."""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from farhand_worker.keeper.folders import remove_folder
from tests.support.images import MACHINE_ENV, machine_layout, machine_root


def docker(*arguments, **keywords):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True, "check": True}
    return subprocess.run(["docker", *map(str, arguments)], **options | keywords)


@contextmanager
def container(image, *options):
    """Its id. It has no network, and runs nothing yet."""
    command = "run", "--detach", "--init", "--network=none", *options, image, "sleep", "1800"
    name = docker(*command).stdout.strip()
    try:
        yield name
    finally:
        docker("rm", "--force", name)


@pytest.fixture(scope="session")
def place():
    folder = Path(tempfile.mkdtemp(prefix="farhand-machines-", dir="/var/tmp"))
    folder.chmod(0o755)
    yield folder
    remove_folder(str(folder))


@pytest.fixture(scope="session")
def image(place):
    """Debian, where a worker of any user can read it."""
    _, folder, tag = machine_layout().split(":")
    return f"oci:{shutil.copytree(folder, place / 'debian')}:{tag}"


@pytest.fixture(scope="session")
def docker_image():
    """The same files and settings, in Docker's engine."""
    if not shutil.which("docker") or docker("version", check=False).returncode:
        pytest.skip("no Docker engine answers")
    name = f"farhand-machine:{machine_root().stem}"
    if not docker("images", "--quiet", name).stdout:
        docker("import", f"--change=ENV PATH={MACHINE_ENV['PATH']}", machine_root(), name)
    return name
