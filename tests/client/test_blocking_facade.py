"""What mypy, `help` and `inspect` say of the blocking classes, which derive from the async ones."""

import inspect
import pickle
import pydoc
import re
import subprocess
import sys
from collections.abc import Generator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import get_type_hints
from unittest.mock import create_autospec

import pytest

import farhand
from farhand import Client, Job, JobStatus, Progress, Shell

CLASSES = [name.removeprefix("Async") for name in farhand.__all__ if name.startswith("Async")]


def methods(name):
    found = inspect.getmembers(getattr(farhand, name), inspect.isfunction)
    return {name: method for name, method in found if not name.startswith("_")}


def mypy(*arguments):
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_types_of_a_users_program():
    mypy(Path(__file__).with_name("typed_program.py"))


@pytest.mark.slow
def test_mypy_sees_every_parameter_and_overload():
    def as_keywords(options):
        return re.sub(r"'(\w+)'\?: (.*?)(?=, '\w+'\?|$)", r"\1: \2 =", options[1])

    def as_blocking(revealed):
        revealed = re.sub(r"\b(\w+\.)+|Async|\*, ", "", revealed)
        # Options are shown either as one TypedDict or as the keywords that it stands for.
        revealed = re.sub(r"\*\*options: \*\*TypedDict\(\w+, \{(.*?)\}\)", as_keywords, revealed)
        revealed = re.sub(r"Coroutine\[Any, Any, (.*?)\](?=, def |\)$|$)", r"\1", revealed)
        revealed = re.sub(r"(, (bool \| )?None)+(?=\])| -> None$", "", revealed)
        revealed = re.sub(r"(Abstract|_Generator)ContextManager", "ContextManager", revealed)
        # The order of a TypedDict's keys depends on whether mypy has it from its cache.
        return sorted(re.split(r", (?=\w+: )|[()]", revealed))

    paths = [(cls, name) for cls in CLASSES for name in methods(f"Async{cls}")]
    program = "import farhand\nfrom typing import cast\n" + "".join(
        f"reveal_type(cast(farhand.{kind}{cls}, None).{name})\n"
        for cls, name in paths
        for kind in ("", "Async")
    )
    revealed = list(map(as_blocking, re.findall(r'Revealed type is "(.*)"', mypy("-c", program))))
    assert dict(zip(paths, revealed[::2], strict=True)) == dict(
        zip(paths, revealed[1::2], strict=True)
    )


@pytest.mark.parametrize("cls", CLASSES)
def test_every_method_has_its_name_parameters_and_docs(cls):
    def shown(method):
        doc = (method.__doc__ or "").replace("Cancelling", "Interrupting")
        return method.__name__, inspect.signature(method).parameters, doc

    for name, method in methods(f"Async{cls}").items():
        blocking = methods(cls)[name]
        assert shown(blocking) == shown(method)
        assert "Async" not in str(inspect.signature(blocking))
        assert not inspect.iscoroutinefunction(inspect.unwrap(blocking))


def test_help():
    text = pydoc.plain(pydoc.render_doc(Client.run))
    assert "function run in module farhand.blocking.client" in text
    assert re.search(r"run\(\s*self,\s+command: ", text)
    assert "Interrupting this kills the job." in text


@pytest.mark.parametrize(
    ("method", "returns"),
    [
        (Client.jobs, list[JobStatus]),
        (Client.submit, Job),
        (Client.shell, Shell),
        (Client.stream, AbstractContextManager[Job]),
        (Client.forward, AbstractContextManager[int]),
        (Job.watch, Generator[Progress]),
    ],
)
def test_return_annotations(method, returns):
    assert inspect.signature(method).return_annotation == returns
    assert get_type_hints(method)["return"] == returns


def test_methods_can_be_mocked_and_pickled():
    with pytest.raises(TypeError, match="command"):
        create_autospec(Client, instance=True).submit()
    assert pickle.loads(pickle.dumps(Client.submit)) is Client.submit


def test_wrong_call_of_a_generator_fails_before_it_is_iterated(fleet):
    with pytest.raises(TypeError, match="evry"):
        fleet.submit("true").watch(evry=1)


def test_handles_have_the_attributes_of_the_async_ones(fleet, key):
    def public(subject):
        return {name for name in dir(subject) if not name.startswith("_")}

    space = fleet.workspace(key)
    with fleet.batch("true", shards=1) as batch:
        for each in (fleet.submit("true"), fleet.session(key), fleet.shell(key), space, batch):
            assert public(each) == public(each._twin)
    space.remove(force=True)


def test_handles_from_before_a_fork_work_on_both_sides(shared, key):
    program = """
import os, sys, farhand
fleet, key = farhand.Client(sys.argv[1]), sys.argv[2]
job, space, shell = fleet.submit("echo job"), fleet.workspace(key), fleet.shell(key)
shell.run("x=shell")
events = job.events(follow=True)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
assert isinstance(list(events)[-1], farhand.Finished)
for result in (job.wait(), space.run("echo space"), shell.run("echo $x")):
    os.write(1, result.stdout)
if child:
    shell.close()
    space.remove(force=True)
"""
    printed = subprocess.check_output([sys.executable, "-c", program, shared.url, key])
    assert printed == b"job\nspace\nshell\n" * 2
