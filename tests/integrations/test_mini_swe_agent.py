import gc
import json

import pytest
import yaml
from minisweagent.environments import get_environment
from minisweagent.exceptions import Submitted

from farhand import FarhandError
from farhand.integrations.mini_swe_agent import FarhandEnvironment


@pytest.fixture
def environment(fleet):
    yield (made := FarhandEnvironment())
    made.cleanup()


def test_its_agent_fixes_a_bug(example):
    printed = example("mini_swe_agent_fix.py")
    assert printed.index("<returncode>1<") < printed.index("passes") < printed.index("Submitted")
    assert "+echo $(($1 + $2))" in printed


def test_a_config_file_names_it_and_gives_its_options(image, monkeypatch):
    monkeypatch.setenv("FORWARDED", "from here")
    config = f"""
        environment_class: farhand.integrations.mini_swe_agent.FarhandEnvironment
        image: {image}
        labels: {{pool: agents}}
        cwd: /etc
        env: {{NUMBER: 1}}
        forward_env: [FORWARDED, UNSET]
    """
    made = get_environment(yaml.safe_load(config))
    command = "cat image-marker; echo $NUMBER $FORWARDED >&2; exit 3"
    expected = {"output": "one\n1 from here\n", "returncode": 3, "exception_info": ""}
    assert made.execute({"command": command}) == expected
    assert (
        json.loads(json.dumps(made.serialize()))["info"]["config"]["environment"]["cwd"] == "/etc"
    )
    del made  # Its batch runner never calls `cleanup`.
    gc.collect()


def test_the_model_hears_of_a_timeout_and_of_a_command_that_cannot_run(environment):
    late = environment.execute({"command": "echo so far; sleep 600"}, timeout=3)
    assert (late["output"], late["returncode"]) == ("so far\n", -1)
    assert "timed out after 3 seconds" in late["exception_info"]
    assert "NUL" in environment.execute({"command": "echo \0"})["exception_info"]


def test_a_command_of_any_length_runs_in_bash(environment):
    command = f"text={'x' * 2_000_000}; [[ $text ]] && echo ${{#text}}"
    assert environment.execute({"command": command})["output"] == "2000000\n"


def test_only_a_command_that_succeeds_submits(environment):
    command = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo patch"
    assert environment.execute({"command": f"{command}; false"})["returncode"] == 1
    with pytest.raises(Submitted) as done:
        environment.execute({"command": command})
    assert done.value.messages[0]["extra"]["submission"] == "patch\n"


def test_a_workspace_that_has_gone_ends_the_run(environment):
    environment.workspace.remove()
    with pytest.raises(FarhandError):
        environment.execute({"command": "true"})


@pytest.mark.parametrize("call", ['().execute({"command": "sleep 600"})', '(setup="sleep 600")'])
def test_ctrl_c_leaves_nothing(interrupt, call):
    interrupt(f"from farhand.integrations.mini_swe_agent import *\nFarhandEnvironment{call}")
