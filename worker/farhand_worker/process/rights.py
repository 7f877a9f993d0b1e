"""How one of the worker's Python helpers comes to have a job's rights, and no more.

It starts with the worker's rights and variables, since the job's user may not be allowed to read
this Python, and a job's variables could make it run the job's code.
"""

import json
import os
import sys
from importlib.machinery import BuiltinImporter, FrozenImporter

from farhand_worker.keeper.channel import Launch, User
from farhand_worker.keeper.entering import Entrance, enter
from farhand_worker.keeper.views import View, enter_view

_RIGHTS, _LATER = b"FARHAND_RIGHTS", b"FARHAND_LATER_"
_FOR_PYTHON = (b"PYTHON", b"LC_", b"LANG=", b"LD_LIBRARY_PATH=", b"HOME=")


def launch_helper(
    module: str,
    arguments: list[bytes],
    workers_env: dict[bytes, bytes],
    user: User | None,
    entrance: Entrance | None,
    jobs_env: dict[bytes, bytes],
    view: View | None = None,
) -> Launch:
    """The module must call `take_jobs_rights` once it has imported all that it needs."""
    if entrance:  # What it starts with stays in its memory.
        workers_env = _for_python(workers_env)
    env = {_LATER + name: value for name, value in jobs_env.items()}
    env[_RIGHTS] = json.dumps([user, entrance, view]).encode()
    argv = [os.fsencode(sys.executable), b"-P", b"-m", module.encode(), *arguments]
    return Launch(argv, workers_env, env, stdin="pipe")


def launch_server(module: str, workers_env: dict[bytes, bytes]) -> Launch:
    """For `files/serving.py`, which gets a job's rights with each order."""
    arguments = [module.encode()]
    env = _for_python(workers_env)
    return launch_helper("farhand_worker.files.serving", arguments, env, None, None, {})


def _for_python(env: dict[bytes, bytes]) -> dict[bytes, bytes]:
    return {name: value for name, value in env.items() if (name + b"=").startswith(_FOR_PYTHON)}


def take_jobs_rights() -> bool:
    """Returns whether it is in a sandbox now."""
    given = dict(os.environb)
    user, entrance, view = json.loads(given[_RIGHTS])
    os.environb.clear()
    os.environb.update(
        {k.removeprefix(_LATER): v for k, v in given.items() if k.startswith(_LATER)}
    )
    if view:
        enter_view(view, user)
    if entrance:
        enter(Entrance(*entrance))
        sys.meta_path[:] = [BuiltinImporter, FrozenImporter]  # Others would find the job's files.
        if child := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            os._exit(code if code >= 0 else 128 - code)
    elif user:
        uid, gid, groups = user
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
    return bool(entrance)
