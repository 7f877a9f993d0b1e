"""The tests of builds, with the buildah that the manual has users install: Debian 13's."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.machines.conftest import container, docker

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.xdist_group("docker")
@pytest.mark.timeout(600)
@pytest.mark.usefixtures("docker_image")
def test_builds_work_with_debians_buildah():
    image = subprocess.check_output([CHECKOUT / "scripts/build-debian-image"], text=True).strip()
    options = [f"--security-opt={it}=unconfined" for it in ("seccomp", "apparmor", "systempaths")]
    options += ["--volume=/tmp", "--volume=/var/tmp", f"--workdir={CHECKOUT}"]
    shown = {str(CHECKOUT), sys.prefix, sys.base_prefix} - {"/usr"}
    with container(image, *options, *(f"--volume={it}:{it}:ro" for it in shown)) as name:
        tests = "tests/sandbox/test_builds.py", "-k", "root and not slow", "-pno:cacheprovider"
        printed = docker("exec", name, sys.executable, "-m", "pytest", *tests, check=False).stdout
    assert " 5 passed, " in printed.splitlines()[-1], printed
