"""mini-swe-agent fixes a bug in a Farhand sandbox. Its model is scripted.

Needs the extra `mini-swe-agent`.
"""

import tempfile
from pathlib import Path

from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.models.test_models import DeterministicModel, make_output

from farhand.integrations.mini_swe_agent import FarhandEnvironment

COMMANDS = [
    "sh test.sh",
    "sed -i 's/$1 - $2/$1 + $2/' add.sh",
    "sh test.sh && echo passes",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
]

script = [make_output("", [{"command": command}], cost=0) for command in COMMANDS]
model = DeterministicModel(outputs=script, cost_per_call=0)

with tempfile.TemporaryDirectory() as project:
    Path(project, "add.sh").write_text("echo $(($1 - $2))\n")
    Path(project, "test.sh").write_text('[ "$(sh add.sh 2 3)" = 5 ]\n')
    environment = FarhandEnvironment(sync=project)
    agent = DefaultAgent(model, environment, **get_config_from_spec("default.yaml")["agent"])
    outcome = agent.run("Make test.sh pass.")

    for message in agent.messages[3:-1:2]:
        print(message["content"])
    print(outcome["exit_status"])
    print(environment.workspace.diff().decode())
    environment.workspace.apply()
