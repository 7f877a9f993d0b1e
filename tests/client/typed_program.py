"""A user's program, for mypy alone. Each `type: ignore` marks a mistake that it must find."""

from collections.abc import Generator
from typing import assert_type

from farhand import (
    Batch,
    Client,
    Job,
    JobStatus,
    Progress,
    Result,
    Session,
    Shell,
    Workspace,
)


def correct(fleet: Client) -> None:
    assert_type(fleet.run("true"), Result[bytes])
    assert_type(fleet.run(["true"], text=True, retries=1), Result[str])
    assert_type(fleet.jobs(limit=1), list[JobStatus])
    job = assert_type(fleet.submit(command="true", name="one"), Job)
    assert_type(Client.submit(fleet, "true"), Job)
    assert_type(job.wait(1, text=True).stdout, str)
    assert_type(job.watch(), Generator[Progress])
    assert_type(fleet.as_completed(fleet.map(["true"]), text=True), Generator[Result[str]])
    assert_type(fleet.session("key"), Session)
    space = assert_type(fleet.workspace("name", sandbox=True), Workspace)
    assert_type(space.list(), list[str])
    assert_type(space.run("true", text=True, tail=10), Result[str])
    shell = assert_type(space.shell("key"), Shell)
    assert_type(shell.run("true"), Result[bytes])
    assert_type(shell.close(), bool)
    with shell.stream("true") as held, fleet.batch("true") as batch, fleet.forward(80) as port:
        assert_type((held, batch, port), tuple[Job, Batch, int])


def mistaken(fleet: Client, job: Job) -> None:
    fleet.submit()  # type: ignore[call-arg]
    fleet.submit("true", retrys=1)  # type: ignore[call-arg]
    fleet.submit("true", retries="one")  # type: ignore[arg-type]
    fleet.stream("true", 1)  # type: ignore[call-arg]
    fleet.run("true", retrys=1)  # type: ignore[call-overload]
    job.resize(rows="1", columns=1)  # type: ignore[arg-type]
    job.restart()  # type: ignore[attr-defined]


class Logging(Job):
    def send_signal(self, signal: int | str) -> None:
        print(signal)
        super().send_signal(signal)
