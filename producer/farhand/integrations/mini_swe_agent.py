"""mini-swe-agent's environment: a workspace that lasts as long as the object."""

import os
from typing import Any

from minisweagent.exceptions import Submitted
from minisweagent.utils.serialize import recursive_merge

from farhand import InvalidInput
from farhand.integrations._commands import JOB_OPTIONS, LEFT_OUT, TAIL, read_end
from farhand.integrations._workspaces import OwnedWorkspace, WorkspaceOptions

__all__ = ["FarhandEnvironment", "FarhandEnvironmentConfig"]

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_UNAME = {"system": "s", "node": "n", "release": "r", "version": "v", "machine": "m"}


class FarhandEnvironmentConfig(WorkspaceOptions):
    """Besides the workspace's options, those that mini-swe-agent's own environments have."""

    cwd: str = ""
    timeout: float = 30
    forward_env: tuple[str, ...] = ()
    interpreter: tuple[str, ...] = ("bash", "-c")


class FarhandEnvironment:
    def __init__(self, **options: Any) -> None:
        self.config = FarhandEnvironmentConfig(**options)
        self._owned = OwnedWorkspace("mini", self.config)
        self.workspace = self._owned.space
        self._uname: dict[str, str] = {}

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Raises Submitted when the agent is done, and a FarhandError if the fleet has failed."""
        config, limit = self.config, timeout or self.config.timeout
        names = (set(config.forward_env) - config.env.keys()) & os.environ.keys()
        options = JOB_OPTIONS | {"cwd": cwd or config.cwd or None, "timeout": limit or None}
        options |= {"env": {name: os.environ[name] for name in names}, "merge_stderr": True}
        command = [*config.interpreter, action.get("command", "")]
        try:
            ended = read_end(result := self.workspace.run(command, tail=TAIL, **options))
        except InvalidInput as error:  # The model's own fault, such as a NUL byte.
            return _failure("", type(error).__name__, str(error))
        if ended.code is None:
            return _failure(ended.text, "TimeoutExpired", f"it timed out after {limit:g} seconds")
        if result.truncated:
            ended = ended._replace(stdout=LEFT_OUT.encode() + ended.stdout)
        first_line, _, rest = ended.text.lstrip().partition("\n")
        if ended.code == 0 and first_line.strip() == _SUBMIT:
            extra = {"exit_status": "Submitted", "submission": rest}
            raise Submitted({"role": "exit", "content": rest, "extra": extra})
        return {"output": ended.text, "returncode": ended.code, "exception_info": ""}

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        """The prompts describe the system, which is the worker's and not the caller's."""
        if not self._uname:
            script = "; ".join(f"uname -{flag} || echo" for flag in _UNAME.values())
            lines = self.workspace.run(script, text=True, slot=False, check=True).stdout
            self._uname = dict(zip(_UNAME, lines.splitlines(), strict=False))
        return recursive_merge(self.config.model_dump(), self._uname, kwargs)

    def serialize(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}.{type(self).__name__}"
        config = {"environment": self.config.model_dump(mode="json"), "environment_type": kind}
        return {"info": {"config": config}}

    def cleanup(self) -> None:
        """Remove the workspace now, unless it was synced and has changes to apply."""
        self._owned.close()


def _failure(output: str, kind: str, cause: str) -> dict[str, Any]:
    return {
        "output": output,
        "returncode": -1,
        "exception_info": f"The command failed: {cause}",
        "extra": {"exception_type": kind, "exception": cause},
    }
