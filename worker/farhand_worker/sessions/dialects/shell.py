"""An interactive bash without a terminal, which sources each command from a file.

Bash's own stdin and stdout carry only our lines. A command gets /dev/null or named pipes of its
own, so it can neither eat the next command nor imitate the report of its end.
"""

import shlex
import signal
from collections.abc import Callable

from farhand_protocol.model.answers import Answer
from farhand_protocol.model.spec import to_bytes
from farhand_worker.sessions.dialects.base import Action, Dialect, Done, Message, Send

# Makes bash drop the rest of the command. It is ignored by default, should the trap be removed.
ABORT = signal.SIGURG
# Tells which command a process comes from, wherever it has gone in the tree.
MARK = "FARHAND_COMMAND"

# Only an interactive bash survives SIGINT and returns to its prompt, so that is how a command is
# left: on ABORT, and where `set -e` would end the shell. An unset variable or a syntax error ends
# it under `set -e` whatever we do; it then leaves its state for a successor.
_PREAMBLE = r"""
PS1= PS2=; unset HISTFILE TMOUT MAILCHECK; set +H +o history -E
__farhand_running= __farhand_errexit= __farhand_status=0
__farhand_return() { builtin return "$1"; }
__farhand_leave() {
    __farhand_status=$1 __farhand_running=
    [[ $- != *e* ]] || __farhand_errexit=1
    builtin set +e; builtin trap - INT; builtin kill -INT $$
}
__farhand_on_error() {
    [[ $- != *e* || $BASHPID != $$ || ! $__farhand_running ]] || __farhand_leave "$1"
}
__farhand_on_abort() {
    [[ $__farhand_running ]] || builtin return 0
    __farhand_leave $(($1 > 128 && $1 != 128 + ABORT_NUMBER ? $1 : 130))
}
# The EXIT trap cannot tell an `exit` from an error by itself.
exit() { { builtin set -- "${@-$?}"; __farhand_running=; } 2>/dev/null; builtin exit "$@"; }
__farhand_on_exit() {
    [[ $- == *e* && $__farhand_running ]] || builtin return 0
    builtin local __farhand_ifs __farhand_name
    __farhand_ifs=${IFS-$' \t\n'}
    builtin local IFS=$'\n'
    {
        builtin echo 'builtin unset $(builtin compgen -e)'
        for __farhand_name in $(builtin compgen -v); do
            case $__farhand_name in
            BASH* | EPOCH* | EUID | UID | PPID | SHELLOPTS | *RANDOM | SECONDS | LINENO | IFS) ;;
            FUNCNAME | GROUPS | DIRSTACK | HISTCMD | PIPESTATUS | _ | __farhand*) ;;
            *) builtin declare -p "$__farhand_name" ;;
            esac
        done
        builtin printf 'IFS=%q\n' "$__farhand_ifs"
        builtin shopt -p; builtin declare -f; builtin alias -p; builtin umask -p
        builtin printf 'builtin cd -- %q\n' "$PWD"
        builtin set +o
        builtin echo "__farhand_status=$(($1 ? $1 : 1))"
    } >|STATE_FILE
}
__farhand_report() {
    __farhand_status=${__farhand_status:-$1} __farhand_running=
    [[ ! $__farhand_errexit ]] || builtin set -e
    __farhand_errexit=
    builtin printf '\n{"turn":%d,"status":%d}\n' "$2" "$__farhand_status"
}
trap '{ __farhand_on_error $?; } 2>/dev/null' ERR
trap '{ __farhand_on_abort $?; } 2>/dev/null' URG
trap '{ __farhand_on_exit $?; } 2>/dev/null' EXIT
""".replace("ABORT_NUMBER", str(int(ABORT)))


class Shell(Dialect):
    """`has_left_state` says whether the file `state` holds anything."""

    def __init__(self, folder: str, state: str, has_left_state: Callable[[], bool]) -> None:
        self._folder = folder
        self._state = shlex.quote(state)
        self._has_left_state = has_left_state
        self._turns = 0

    def command(self, argv: list[str]) -> list[str]:
        return [*argv, "--norc", "--noprofile", "--noediting", "+m", "-i"]

    def open(self) -> list[Action]:
        state = self._state
        text = _PREAMBLE.replace("STATE_FILE", state)
        if self._turns:
            text += f"builtin source {state}\n: >|{state}\n{self._report()}"
        return [Send(to_bytes(text))]

    def begin(self, text: str, *, has_stdin: bool = False) -> list[Action]:
        """The command is in the file `<text>.sh`. `<text>.out` and `<text>.in` are its pipes."""
        self._turns += 1
        script, pipe = self._path(f"{text}.sh"), self._path(f"{text}.out")
        stdin = self._path(f"{text}.in") if has_stdin else "/dev/null"
        # The report has a line of its own, which an abort does not drop. `&& :` sets `$?` as the
        # last command left it, without counting as a failure.
        line = (
            f"builtin export {MARK}={text}; "
            "__farhand_last=$__farhand_status __farhand_status= __farhand_running=1; "
            '__farhand_return "$__farhand_last" && :; '
            f"builtin source {script} <{stdin} >{pipe} 2>&1\n{self._report()}"
        )
        return [Send(to_bytes(line))]

    def feed(self, message: Message) -> list[Action]:
        match message:
            case {"turn": self._turns, "status": int() as status}:
                return [Done(Answer(), exit_code=status)]
        return []

    def restarts(self) -> bool:
        return self._has_left_state()

    def _report(self) -> str:
        return f"__farhand_report $? {self._turns}\n"

    def _path(self, name: str) -> str:
        return shlex.quote(f"{self._folder}/{name}")
