"""Reads and writes plain files with sh, which starts much faster than the worker's Python.

Whatever is unusual, such as a link or an error, is left to the worker's operation.
"""

import os

from msgspec.structs import replace

from farhand.aio.backend import Backend
from farhand.aio.workspaces.channel import run_unlisted, without_slot
from farhand_protocol.model.spec import Spec, from_word, to_bytes
from farhand_protocol.model.states import State
from farhand_protocol.store.payload import HARD_LIMIT, encode_spec

# Content travels as an argument, so that a caller who dies leaves no draft.
_LARGEST_WRITE = 64 * 1024

# Arguments: where to start, the file's name, the script's own argument, and the folders between.
_ENTER = """
cd "$1" || exit; file=./$2 given=$3; shift 3
for folder; do
  [ ! -L "./$folder" ] && {{ [ -d "./$folder" ] || {missing}; }} && cd "./$folder" || exit
done
[ ! -L "$file" ] || exit
"""
_READ = (
    _ENTER.format(missing="false")
    + """
[ -f "$file" ] || exit
[ -z "$given" ] || exec head -c "$given" "$file"
exec cat "$file"
"""
)
_WRITE = (
    _ENTER.format(missing='mkdir "./$folder"')
    + """
[ ! -e "$file" ] || { [ -f "$file" ] && [ -w "$file" ] && [ ! -u "$file" ] && [ ! -g "$file" ]; } ||
  exit
set -C; trap 'rm -f "./$0"; exit 1' TERM
if [ -e "$file" ]; then
  umask 077; printf %s "$given" >"./$0" && chmod --reference="$file" "./$0"
else
  printf %s "$given" >"./$0"
fi && mv -f "./$0" "$file" || { rm -f "./$0"; exit 1; }
"""
)


async def try_read(
    backend: Backend, workspace: str, user: str | None, path: str, most: int | None
) -> bytes | None:
    """Up to `most` bytes of the file."""
    return await _run(backend, workspace, user, _READ, "read", path, b"%d" % most if most else b"")


async def try_write(
    backend: Backend, workspace: str, user: str | None, path: str, data: bytes
) -> bool:
    if len(data) > _LARGEST_WRITE or b"\0" in data:
        return False
    draft = f".farhand-{os.urandom(6).hex()}"
    return await _run(backend, workspace, user, _WRITE, draft, path, data) is not None


async def _run(
    backend: Backend,
    workspace: str,
    user: str | None,
    script: str,
    name: str,
    path: str,
    given: bytes,
) -> bytes | None:
    *folders, file = to_bytes(path).split(b"/")
    if b".." in folders:
        return None
    start = "/" if os.path.isabs(path) else "."
    words: list[str | bytes] = ["/bin/sh", "-c", script, name, start, file, given]
    words += filter(None, folders)
    spec = Spec([from_word(word, "the path") for word in words], verbatim=True, run_as=user)
    shown = without_slot(backend, workspace, ["workspace", "file", path], {})
    record = replace(shown.record, only_reads=+(script is _READ))
    submission = replace(shown, data=encode_spec(spec, HARD_LIMIT), record=record)
    async with run_unlisted(backend, submission, waits_at_once=True) as job:
        status, collector = await job._wait(None, output=True)
    result = collector.result(status, text=False, check=False)
    is_whole = result.state == State.SUCCEEDED and not result.truncated
    return bytes(result.stdout) if is_whole else None
