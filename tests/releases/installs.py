"""Today's Farhand and the released ones, each in an environment of its own."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.cluster import Cli, child
from tests.support.servers import clean_environment

_HERE = Path(__file__).parent
COMMITS = [
    line for line in (_HERE / "commits.txt").read_text().splitlines() if line and line[0] != "#"
]
AGENT = child("fake_claude")


class Install(NamedTuple):
    folder: Path

    @property
    def farhand(self):
        return [str(self.folder / "bin/farhand")]

    @property
    def has_workspaces(self):
        return not self.folder.name.startswith("1f11b70")

    def cli(self, stack, **env):
        return Cli(stack, self.farhand, **env)

    def worker(self, cluster, *options, **keywords):
        return cluster.worker(*options, program=self.farhand, **keywords)

    def run(self, *arguments, **keywords):
        """Run one of programs/ with this Farhand, and return the JSON that it prints."""
        done = self.attempt(*arguments, **keywords)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def attempt(self, program, *arguments, cwd=None, **env):
        return subprocess.run(
            [self.folder / "bin/python", "-I", _HERE / "programs" / f"{program}.py", *arguments],
            env=clean_environment(AGENT=json.dumps(AGENT), **env),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=90,
        )


TODAY = Install(Path(sys.prefix))


def released(commit):
    folder = _HERE.parents[1] / ".tools/releases" / commit
    assert (folder / ".ready").exists(), f"{commit:.7} is not installed: run `make releases`"
    return Install(folder)
