"""Inspect's own suite for sandbox providers, on the worker's programs and on an image."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from farhand.integrations.inspect import FarhandConfig, FarhandSandboxEnvironment
from tests.support.images import machine_layout

pytestmark = pytest.mark.anyio

# Each adds an account as root, and switches to it, which takes an image.
NEED_A_SECOND_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
# Each expects a file's mode to stop it. That does not stop root, here or under Docker.
NEED_NO_ROOT = {
    "test_read_file_not_allowed",
    "test_write_binary_file_without_permissions",
    "test_write_text_file_without_permissions",
}
CANNOT_PASS = {"programs": NEED_A_SECOND_USER, "image": NEED_NO_ROOT}


@pytest.fixture(params=["programs", "image"])
async def sandbox_env(request, fleet):
    if request.node.originalname in CANNOT_PASS[request.param]:
        request.applymarker(pytest.mark.xfail(reason="it needs another user", strict=True))
    config = FarhandConfig(image=machine_layout() if request.param == "image" else None)
    environments = await FarhandSandboxEnvironment.sample_init("check", config, {})
    yield environments["default"]
    await FarhandSandboxEnvironment.sample_cleanup("check", config, environments, False)
    await FarhandSandboxEnvironment.task_cleanup("check", config, True)
