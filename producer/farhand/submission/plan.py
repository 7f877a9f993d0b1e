"""A batch's jobs before they are submitted: checked, counted, and kept on disk."""

import hashlib
import json
import marshal
import posixpath
import re
import shlex
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, cast

from farhand.submission.keywords import JobOptions
from farhand.submission.options import Command, as_list, check_list, check_variables, split_command
from farhand.submission.placeholders import PLACEHOLDER, Braces, Placeholders, Row
from farhand.submission.rows import Item, Shape
from farhand.submission.shared_folder import find_overlap, has_own_folder, refusal
from farhand.submission.template import (
    FLAGS,
    SEEN_BY_JOB,
    OptionTemplate,
    Template,
    fill_pattern,
    fixed_texts,
    option_texts,
)
from farhand_protocol.model.errors import InvalidInput
from farhand_protocol.model.names import check_identifier, check_pairs, check_text
from farhand_protocol.model.spec import Spec, Word, from_word, to_bytes, to_local
from farhand_protocol.model.units import parse_count

_MOST_SHARDS = 1_000_000
_LONGEST_LABEL = 1000


class Task(NamedTuple):
    shard: int
    item: str
    command: list[bytes] | str
    options: JobOptions
    route: str | None
    filled: dict[str, Any]  # Those of its options that had a placeholder.
    fingerprint: str  # What it does, by which a resumed batch knows it again.
    label: str  # What is stored of its item, to name the job by.


class Plan:
    """With `routes` each item is a worker's name, which is never appended to the command."""

    def __init__(
        self,
        command: Command | None,
        items: Iterable[Item] | None,
        shards: int | None,
        options: JobOptions,
        routes: Sequence[str] = (),
        *,
        braces: Braces | None = None,
        outputs: Word | Sequence[Word] | None = None,
    ) -> None:
        if (items is None) == (shards is None):
            raise InvalidInput("a batch takes either items or a number of shards")
        if items is not None:
            items = check_list(items, "a batch", "items")
        if command is None and items is None:
            raise InvalidInput("shards need a command")
        if options.get("idempotency_key") is not None or options.get("stdin"):
            raise InvalidInput("a batch's jobs can have neither an idempotency key nor stdin (-i)")
        argv, shell = (None, None) if command is None else split_command(command)
        if command is not None:
            Spec(argv, shell)
        check_variables(options.get("env") or {})
        self.outputs = [from_word(each, "outputs") for each in as_list(outputs)]
        self.options = options
        self._routes = routes
        self._is_sharded = items is None
        self._patterns = [from_word(each, "a pattern") for each in as_list(options.get("collect"))]
        self._cwd = from_word(options.get("cwd") or "", "cwd")
        if items is None:
            items = map(str, range(1, parse_count(shards or 0, "shards", 1, _MOST_SHARDS) + 1))
        first = list(islice(items, 1))
        self._shape = Shape(first[0] if first else "")
        self._learn_placeholders(argv or shell, braces)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._longest: Row = ()
        self._last: Row = ()
        self.total = 0
        try:
            for item in chain(first, items):
                self._add(item)
            self._refuse_shared_files()
        except BaseException:
            self.close()
            raise
        self._untaken = self.tasks()

    def close(self) -> None:
        self._file.close()

    @property
    def largest(self) -> Task:
        """If it can be submitted, all can."""
        return self._task(self._longest or ("x",), self.total)

    @property
    def last(self) -> Task:
        return self._task(self._last, self.total)

    @property
    def collected(self) -> list[str]:
        """Patterns for the files that any of the jobs collects."""
        return [PLACEHOLDER.sub(self._any_value, each) for each in self._patterns]

    def take(self, count: int) -> list[Task]:
        return list(islice(self._untaken, count))

    def tasks(self, after: int = 0) -> Iterator[Task]:
        """All with a higher number, whatever has been taken."""
        return (self._task(row, shard) for shard, row in self._rows() if shard > after)

    def _rows(self) -> Iterator[tuple[int, Row]]:
        position = 0
        for shard in range(1, self.total + 1):
            self._file.seek(position)
            row = marshal.load(self._file)
            position = self._file.tell()
            yield shard, row

    def _any_value(self, found: re.Match[str]) -> str:
        return "{*,*/**/*}" if self._names.varies(found[0]) else found[0]

    def _learn_placeholders(self, command: str | list[str] | None, braces: Braces | None) -> None:
        from farhand.submission.nested_shell import NestedShells  # Slow to import.

        width = self._shape.width
        if command is None and (width or 1) > 1:
            raise InvalidInput("items of several values need a command")
        self._names = names = Placeholders(width, self._shape.columns, braces)
        names.review(as_list(command), "the command")
        names.review(self._patterns, "--collect")
        options = list(option_texts(self.options))
        for keyword, key, text in options:
            names.review([text], f"{FLAGS[keyword]} {key or ''}".strip(), is_option=True)
        for flag, text in fixed_texts(self.options):
            names.refuse_any(text, flag)
        for path in self.outputs:
            names.refuse_any(path, f"{path!r:.80}, where results go")
        self._nested = NestedShells(command, names)
        self._varying = OptionTemplate(self.options, names)
        is_placed = self._is_sharded or self._routes or (width and self._varying.gives_value)
        self._template = Template(command, appends=not is_placed, names=names)
        # A table's other columns may be private, so they are not stored. Nor is a second copy of
        # an item that is itself the command.
        texts = [*as_list(command), *self._patterns, *(text for _, _, text in options)]
        used = {at for text in texts for place in names.places_in(text) for at in place.columns}
        self._labels = sorted(used) if used and width else range(width or 1) if command else ()

    def _refuse_shared_files(self) -> None:
        patterns = [each for each in self._patterns if not each.startswith("!")]
        if not patterns or self._routes or has_own_folder(self.options, self._cwd):
            return
        folder = f"{self.options.get('workspace')} {self._cwd}"
        for pattern in patterns:
            if not self._names.varies(f"{folder} {pattern}"):
                raise refusal(pattern, self.options)
        if len(patterns) == 1 and "{shard}" in patterns[0] and "*" not in patterns[0]:
            return
        if jobs := find_overlap(path for each in patterns for path in self._paths(each)):
            raise refusal(" ".join(patterns), self.options, "jobs {} and {}".format(*jobs))

    def _paths(self, pattern: str) -> Iterator[tuple[str, int]]:
        """The pattern as each job sees it, behind the job's workspace and directory."""
        for shard, row in self._rows():
            filled = self._varying.fill(row, shard, self.total)
            own = fill_pattern(pattern, self._names, row, shard, self.total)
            path = posixpath.join(filled.get("cwd", self._cwd), own)
            yield f"{filled.get('workspace')}/{path}", shard

    def _add(self, given: Item) -> None:
        self.total += 1
        row = self._shape.row_of(given, self.total)
        command = self._template.fill(row, self.total, _MOST_SHARDS)
        argv, shell = (None, command) if isinstance(command, str) else (command, None)
        filled = self._varying.fill(row, self.total, _MOST_SHARDS)
        is_in_tree = self.options.get("sync") is not None and self.options.get("workspace") is None
        try:
            self._nested.check(row)
            _check_filled(filled)
            Spec(
                argv,
                shell,
                env=filled.get("env", {}),
                cwd=filled.get("cwd", self._cwd),
                tree="any" if is_in_tree else None,
                collect=self._collect(row, self.total),
            )
        except InvalidInput as error:
            raise InvalidInput(f"item {self.total}: {error}") from None
        self._longest = max(row, self._longest, key=lambda each: sum(map(len, each)))
        self._last = row
        marshal.dump(row, self._file)

    def _collect(self, row: Row, shard: int) -> list[str]:
        return [fill_pattern(each, self._names, row, shard, self.total) for each in self._patterns]

    def _task(self, row: Row, shard: int) -> Task:
        filled = self._varying.fill(row, shard, self.total)
        options = self._options(filled, shard)
        options["collect"] = [to_bytes(pattern) for pattern in self._collect(row, shard)]
        command = self._template.fill(row, shard, self.total)
        route = self._routes[shard - 1] if self._routes else None
        # A row's unused columns do not count. A shard is a different one in another split.
        seen = [filled.get(keyword) for keyword in SEEN_BY_JOB]
        what = command, seen, self._names.is_plain and row, self._is_sharded and self.total
        digest = hashlib.blake2s(json.dumps(what, sort_keys=True).encode(), digest_size=12)
        local = to_local(command) if isinstance(command, str) else list(map(to_bytes, command))
        label = _show([row[at] for at in self._labels if at < len(row)])[:_LONGEST_LABEL]
        return Task(shard, _show(row), local, options, route, filled, digest.hexdigest(), label)

    def _options(self, filled: dict[str, Any], shard: int) -> JobOptions:
        options = {**self.options, **filled}
        env = {to_local(name): to_bytes(value) for name, value in filled.get("env", {}).items()}
        numbers = {"FARHAND_SHARD": str(shard), "FARHAND_SHARDS": str(self.total)}
        options["env"] = {**(self.options.get("env") or {}), **env, **numbers}
        if "tags" in filled:
            options["tags"] = {**(self.options.get("tags") or {}), **filled["tags"]}
        if "cwd" in filled:
            options["cwd"] = to_bytes(filled["cwd"])
        return cast("JobOptions", options)


def _show(values: Sequence[str]) -> str:
    return values[0] if len(values) == 1 else shlex.join(values)


def _check_filled(filled: dict[str, Any]) -> None:
    if "name" in filled:
        check_text(filled["name"], "--name")
    if "workspace" in filled:
        check_identifier(filled["workspace"], "-w")
    if "tags" in filled:
        check_pairs(filled["tags"], "tag")
    if filled.get("cwd") == "":
        raise InvalidInput("the directory is empty")
