"""Deep Agents' sandbox backend. Its file tools run `python3` in the workspace."""

import os
from typing import Any, Self

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from farhand import AsyncClient, InvalidInput, RequestRefused, Result
from farhand.integrations._commands import JOB_OPTIONS, TAIL, read_end
from farhand.integrations._workspaces import OwnedWorkspace, WorkspaceOptions, reopen

__all__ = ["FarhandSandbox"]

_FILE_ERRORS = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
    InvalidInput: "invalid_path",
}


class FarhandSandbox(BaseSandbox):
    """A new workspace. It goes with `close`, with this object, or as Python exits.

    One that was synced stays for as long as it has changes to apply.
    """

    def __init__(self, *, url: str | None = None, timeout: int = 120, **options: Any) -> None:
        """`timeout` is in seconds, for a command that is given none. 0 is no limit."""
        self._timeout = timeout
        self._config = WorkspaceOptions(**options)
        self._url = url or os.environ.get("FARHAND_URL") or None
        self._owned = OwnedWorkspace("deepagents", self._config, self._url)
        self.workspace = self._owned.space

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._owned.close()

    @property
    def id(self) -> str:
        return self.workspace.name

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        try:
            result = self.workspace.run(command, **self._options(timeout))
        except InvalidInput as error:  # The model's own fault, such as a NUL byte.
            return ExecuteResponse(f"Error: {error}", 1)
        return _response(result)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Not `execute` in a thread, as inherited: cancelling that would leave the command."""
        try:
            # A client of its own, since each call may come from another event loop.
            async with AsyncClient(self._url) as fleet:
                space = await reopen(fleet, self.id, self._config)
                result = await space.run(command, **self._options(timeout))
        except InvalidInput as error:
            return ExecuteResponse(f"Error: {error}", 1)
        return _response(result)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self.workspace.write(path, content)
        except (InvalidInput, RequestRefused) as error:
            return FileUploadResponse(path, _error_code(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, self.workspace.read(path))
        except (InvalidInput, RequestRefused) as error:
            return FileDownloadResponse(path, None, _error_code(error))

    def _options(self, timeout: int | None) -> dict[str, Any]:
        limit = (self._timeout if timeout is None else timeout) or None
        return {**JOB_OPTIONS, "timeout": limit, "merge_stderr": True, "tail": TAIL}


def _response(result: Result[bytes]) -> ExecuteResponse:
    ended = read_end(result)
    if ended.code is None:
        notice = "Error: the command timed out. Give it a longer `timeout` if it needs one."
        return ExecuteResponse(f"{ended.text}\n{notice}".lstrip(), 124, result.truncated)
    return ExecuteResponse(ended.text, ended.code, result.truncated)


def _error_code(error: Exception) -> str:
    return next(
        (code for kind, code in _FILE_ERRORS.items() if isinstance(error, kind)), str(error)
    )
