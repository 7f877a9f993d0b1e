import subprocess
import sys

import anyio
import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.solver import solver
from inspect_ai.util import (
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandbox,
)
from inspect_ai.util._sandbox.limits import override_max_exec_output_size

from farhand import InvalidInput
from farhand.integrations._compose import read_compose
from farhand.integrations.inspect import FarhandConfig, FarhandSandboxEnvironment
from tests.integrations.conftest import SECRET


def evaluate(work, config=None, sample=None, **options):
    """Runs `work` as the solver of one sample, and returns the log."""

    @solver
    def only_step():
        async def solve(state, generate):
            await work(sandbox())
            return state

        return solve

    spec = SandboxEnvironmentSpec("farhand", config)
    task = Task([sample or Sample("")], solver=only_step(), sandbox=spec)
    [log] = eval(task, "mockllm/model", log_dir="logs", **options)
    return log


def succeed(*arguments, **options):
    log = evaluate(*arguments, **options)
    assert log.status == "success", log.error.traceback
    return log


def test_an_eval_finds_the_provider_by_its_name(example):
    assert "accuracy: 1.0" in example("inspect_eval.py")


def test_a_config_gives_the_workspace_its_options_and_survives_in_the_log(image):
    async def work(box):
        script = "cat /etc/image-marker; echo $GREETING $API_KEY; echo $API_KEY > key"
        assert (await box.exec(["sh", "-c", script], user="root")).stdout == "one\nhi ***\n"
        assert await box.read_file("key") == SECRET + "\n"

    config = FarhandConfig(
        image=image, secrets=["API_KEY"], labels={"pool": "agents"}, env={"GREETING": "hi"}
    )
    assert read_eval_log(succeed(work, config).location).eval.sandbox.config == config


def test_a_file_gives_options_with_a_tree_relative_to_it(tmp_path):
    async def work(box):
        assert await box.read_file("all") == "synced\ngiven\n"

    (tmp_path / "task/tree").mkdir(parents=True)
    (tmp_path / "task/tree/one").write_text("synced\n")
    (config := tmp_path / "task/farhand.toml").write_text('sync = "tree"\nsetup = "cp one all"\n')
    succeed(work, str(config), Sample("", files={"two": "given\n"}, setup="cat two >> all"))


def test_a_tasks_dockerfile_is_built(tmp_path, image):
    async def work(box):
        assert (await box.exec(["sh", "-c", "pwd; cat given built"])).stdout == "/app\na\nb\n"

    (tmp_path / "given").write_text("a\n")
    steps = f"FROM {image}\nWORKDIR /app\nCOPY given .\nRUN echo b > built\n"
    (tmp_path / "Dockerfile").write_text(steps)
    succeed(work, "Dockerfile")
    succeed(work)  # Inspect finds it beside the task.


def test_a_compose_file_with_one_service_is_run_as_that_service(tmp_path, image):
    async def work(box):
        found = await box.exec(["sh", "-c", "echo $(id -u) $PWD $WORD; cat /tmp/up"])
        assert found.stdout == "7 /srv hello\nserving\n"
        status = await box.as_type(FarhandSandboxEnvironment).workspace.status()
        assert (status.sandbox["memory"], status.sandbox.get("network")) == (256 << 20, None)

    (tmp_path / "compose.yaml").write_text("""services:
      default:
        image: $SAMPLE_METADATA_IMAGE
        command: sh -c 'echo serving > /tmp/new; mv /tmp/new /tmp/up; sleep 600'
        healthcheck: {test: cat /tmp/up}
        user: 7
        working_dir: /srv
        environment: ["WORD=${SAMPLE_METADATA_WORD:-none}"]
        mem_limit: 256m
        network_mode: none
    """)
    succeed(work, "compose.yaml", Sample("", metadata={"word": "hello", "image": image}))


def test_a_service_that_cannot_start_fails_its_sample(tmp_path, image):
    (tmp_path / "compose.yaml").write_text(
        f"services: {{default: {{image: '{image}', command: /bin/absent, network_mode: none}}}}"
    )
    assert "is no program" in evaluate(None, "compose.yaml").error.message


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("$A ${A} $$A $", "a a $A $"),
        ("${EMPTY:-x} ${EMPTY-y} ${UNSET-z} ${UNSET:-${A}!}", "x  z a!"),
        ("${A:+x} ${EMPTY:+y} ${EMPTY+z} ${A:?needed}", "x  z a"),
    ],
)
def test_a_compose_file_has_the_variables_of_its_dotenv(tmp_path, written, value):
    (tmp_path / ".env").write_text("A=a\nEMPTY=\n")
    compose = {"services": {"one": {"image": "x", "environment": {"V": written}}}}
    assert read_compose(compose, tmp_path, {})[0]["env"] == {"V": value}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (FarhandConfig(labels={"gpu": "a100"}), "gpu=a100"),
        (FarhandConfig(setup="exit 3"), "code 3"),
    ],
)
def test_a_workspace_that_cannot_be_made_fails_the_eval_with_the_cause(config, cause):
    assert cause in evaluate(None, config).error.message


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.toml", 'imagee = "x"', "imagee"),
        ("a.json", "{}", ".toml file"),
        ("compose.yaml", "services: {a: {image: x}, b: {image: x}}", "one service, and this has 2"),
        ("compose.yaml", "services: {a: {image: x, privileged: true}}", "`privileged`"),
        ("compose.yaml", "services: {a: {image: x, mem_limit: much}}", "'much', which is no size"),
        ("compose.yaml", "services: {a: {image: '${UNSET:?set it}'}}", "variable UNSET: set it"),
        ("compose.yaml", "services: {a: {image: '${A:-${B:-${C}}}'}}", "cannot read a variable"),
        ("compose.yaml", "services: [", "cannot use compose.yaml"),
    ],
)
async def test_a_wrong_config_is_refused_before_any_sample(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidInput, match=cause):
        await FarhandSandboxEnvironment.task_init("task", name)


def test_limits_and_failures_are_reported_in_inspects_terms(fleet):
    async def work(box):
        with override_max_exec_output_size(7):
            assert (await box.exec(["seq", "100000"])).stdout == "100000\n"
        with pytest.raises(SandboxTimeoutError) as timeout:
            await box.exec(["sh", "-c", "echo so far; sleep 600"], timeout=3)
        assert (timeout.value.reason, timeout.value.truncated_output) == ("command", "so far\n")
        missing = await box.exec(["no-such-program"])
        assert (missing.returncode, "no-such-program" in missing.stderr) == (127, True)
        with pytest.raises(SandboxUserUnsupportedError):
            await box.exec(["true"], user="root")
        with pytest.raises(PermissionError):
            await box.write_file("/usr/new", "")
        fleet.workspace(box.as_type(FarhandSandboxEnvironment).workspace.name).remove()
        with pytest.raises(SandboxUnavailableError, match="removed"):
            await box.exec(["true"])

    succeed(work)


def test_a_cancelled_command_is_killed(fleet):
    async def work(box):
        async with anyio.create_task_group() as group:
            group.start_soon(box.exec, ["sh", "-c", "touch started; sleep 600"])
            await box.exec(["sh", "-c", "until [ -e started ]; do sleep 0.02; done"])
            group.cancel_scope.cancel()
        assert not [job for job in fleet.jobs(states=["running"]) if "sleep 600" in job.command[-1]]

    succeed(work)


def test_a_kept_workspace_is_removed_by_inspects_own_cleanup(fleet):
    succeed(lambda box: box.write_file("note", "kept"), sandbox_cleanup=False)
    [kept] = fleet.workspaces()
    assert fleet.workspace(kept.name).read("note") == b"kept"
    other = fleet.workspace("inspect-mine")
    anyio.run(FarhandSandboxEnvironment.cli_cleanup, None)
    assert [each.name for each in fleet.workspaces()] == [other.name]
    other.remove()


def test_its_cleanup_spares_other_users_and_evals_that_still_run(fleet, monkeypatch):
    program = """
import anyio
from farhand.integrations.inspect import FarhandSandboxEnvironment as Box
async def main():
    await Box.sample_init("task", None, {})
    print(flush=True)
    await anyio.sleep_forever()
anyio.run(main)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as running:
        try:
            running.stdout.readline()
            anyio.run(FarhandSandboxEnvironment.cli_cleanup, None)
        finally:
            running.kill()
    with monkeypatch.context() as patch:
        patch.setenv("FARHAND_USER", "someone else")
        anyio.run(FarhandSandboxEnvironment.cli_cleanup, None)
    assert len(fleet.workspaces()) == 1
    anyio.run(FarhandSandboxEnvironment.cli_cleanup, None)
    assert fleet.workspaces() == []


def test_ctrl_c_leaves_nothing_during_a_command_or_a_set_up(interrupt):
    interrupt(
        """
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import SandboxEnvironmentSpec, sandbox
from farhand.integrations.inspect import FarhandConfig

@solver
def sleep():
    async def solve(state, generate):
        await sandbox().exec(["sleep", "600"])
    return solve

slow = SandboxEnvironmentSpec("farhand", FarhandConfig(setup="sleep 600"))
samples = [Sample("", sandbox=each) for each in ("farhand", "farhand", slow)]
eval(Task(samples, solver=sleep()), "mockllm/model")
""",
        count=3,
    )
