"""Docker's command line, and the containers that a test made with it."""

import json
import subprocess
from dataclasses import dataclass


def execute(*command, check=True, timeout=60, **keywords):
    result = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
        **keywords,
    )
    assert not (check and result.returncode), f"{command} failed:\n{result.stdout}{result.stderr}"
    return result


def docker(*arguments, **keywords):
    return execute("docker", *arguments, **keywords).stdout


def why_no_engine():
    """None if an engine answers."""
    try:
        answer = execute("docker", "version", check=False, timeout=30)
    except (FileNotFoundError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (answer.stderr.strip() or "`docker version` failed") if answer.returncode else None


@dataclass(frozen=True)
class Container:
    # The short id is also the host's name, and so the name of the worker inside.
    name: str

    def inspect(self):
        return json.loads(docker("container", "inspect", self.name))[0]

    @property
    def state(self):
        return self.inspect()["State"]

    def shell(self, text):
        return docker("exec", self.name, "sh", "-c", text)

    def user_of_pid_1(self):
        return int(self.shell("grep ^Uid: /proc/1/status").split()[1])

    def processes_of(self, job):
        """The pids that inherited this job's id. A zombie's environment is empty."""
        found = self.shell(f"grep -lsxz FARHAND_JOB_ID={job.id} /proc/[0-9]*/environ || true")
        return [int(path.split("/")[2]) for path in found.split()]
