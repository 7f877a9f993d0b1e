"""A real interactive bash on a terminal."""

import os
import re
import termios
from contextlib import suppress
from pathlib import Path

import pexpect
import psutil

from tests.support.servers import FARHAND, allow_interrupts
from tests.support.waiting import TIMEOUT, named, until

PROMPT = "READY> "
CTRL_C, CTRL_D, CTRL_Z, DETACH = "\x03", "\x04", "\x1a", "\x10\x11"


class Shell:
    def __init__(self, env, cwd):
        path = f"{Path(FARHAND[0]).parent}:{env['PATH']}"
        self.terminal = pexpect.spawn(
            "bash",
            # Without readline, which would hide a wrong mode by setting its own.
            ["--norc", "--noprofile", "--noediting", "-i"],
            env=env | {"PATH": path, "PS1": PROMPT, "TERM": "xterm-256color", "HISTFILE": ""},
            cwd=cwd,
            dimensions=(30, 100),
            encoding="utf-8",
            codec_errors="replace",
            timeout=TIMEOUT,
            preexec_fn=allow_interrupts,
        )
        self.terminal.delaybeforesend = None
        self.bash = psutil.Process(self.terminal.pid)
        self.prompt()
        self.stty = self.command("stty -g")

    def close(self):
        family = self.bash.children(recursive=True) if self.bash.is_running() else []
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.terminal.close(force=True)

    def type(self, keys):
        self.terminal.send(keys)

    def start(self, line):
        self.type(line + "\n")
        self.terminal.expect_exact(line + "\r\n")

    def expect(self, pattern):
        self.terminal.expect(pattern)
        return self.terminal.match

    def expect_all(self, *texts):
        """In any order, since a full-screen program may draw its parts one by one."""
        missing = list(texts)
        while missing:
            missing.pop(self.terminal.expect_exact(missing))

    def prompt(self):
        """Wait for the prompt, and return what came before it."""
        self.terminal.expect_exact(PROMPT)
        return self.terminal.before

    def command(self, line):
        self.start(line)
        return self.prompt()

    def status(self):
        """Wait for the foreground command, and check that it has put the terminal back."""
        self.prompt()
        status = int(re.search(r"status=(\d+)", self.command("echo status=$?"))[1])
        self.assert_usable()
        return status

    def assert_usable(self):
        assert self.stty in self.command("stty -g")
        assert self.foreground == self.bash.pid

    def wait_until_raw(self):
        until(lambda: not self.mode[3] & termios.ICANON, "raw mode")

    @property
    def mode(self):
        return termios.tcgetattr(self.terminal.child_fd)

    @property
    def foreground(self):
        return os.tcgetpgrp(self.terminal.child_fd)

    @property
    def client(self):
        family = self.bash.children(recursive=True)
        [client] = named("farhand", family)
        return client
