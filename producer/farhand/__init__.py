"""Run a command on any machine of a fleet as if it were a local process.

What this module exports is public. The modules below it are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from farhand_protocol import __version__ as __version__
from farhand_protocol.model.errors import FarhandError as FarhandError
from farhand_protocol.model.errors import InvalidInput as InvalidInput
from farhand_protocol.model.errors import JobNotFound as JobNotFound
from farhand_protocol.model.errors import RedisFull as RedisFull
from farhand_protocol.model.errors import RedisUnavailable as RedisUnavailable
from farhand_protocol.model.errors import RequestRefused as RequestRefused
from farhand_protocol.model.errors import SessionBusy as SessionBusy
from farhand_protocol.model.errors import StoreFailed as StoreFailed
from farhand_protocol.model.errors import WaitTimeout as WaitTimeout
from farhand_protocol.model.states import State as State

if TYPE_CHECKING:
    from farhand.aio.batch import AsyncBatch as AsyncBatch
    from farhand.aio.client import AsyncClient as AsyncClient
    from farhand.aio.job import AsyncJob as AsyncJob
    from farhand.aio.operations.doctor import Check as Check
    from farhand.aio.session import AsyncSession as AsyncSession
    from farhand.aio.session import AsyncShell as AsyncShell
    from farhand.aio.workspace import AsyncWorkspace as AsyncWorkspace
    from farhand.blocking.batch import Batch as Batch
    from farhand.blocking.client import Client as Client
    from farhand.blocking.job import Job as Job
    from farhand.blocking.session import Session as Session
    from farhand.blocking.session import Shell as Shell
    from farhand.blocking.workspace import Workspace as Workspace
    from farhand.results.diagnosis import Diagnosis as Diagnosis
    from farhand.results.diagnosis import Progress as Progress
    from farhand.results.junit import JUnitReport as JUnitReport
    from farhand.results.result import BatchResult as BatchResult
    from farhand.results.result import JobFailed as JobFailed
    from farhand.results.result import Reply as Reply
    from farhand.results.result import Result as Result
    from farhand.results.turn import Turn as Turn
    from farhand.results.turn import TurnError as TurnError
    from farhand.results.usage import Usage as Usage
    from farhand.submission.config import profile as profile
    from farhand.submission.keywords import JobOptions as JobOptions
    from farhand_protocol.model.events import Event as Event
    from farhand_protocol.model.events import Finished as Finished
    from farhand_protocol.model.events import Gap as Gap
    from farhand_protocol.model.events import Heartbeat as Heartbeat
    from farhand_protocol.model.events import Notice as Notice
    from farhand_protocol.model.events import Output as Output
    from farhand_protocol.model.events import Paused as Paused
    from farhand_protocol.model.events import PermissionDecision as PermissionDecision
    from farhand_protocol.model.events import Prompt as Prompt
    from farhand_protocol.model.events import Resumed as Resumed
    from farhand_protocol.model.events import Started as Started
    from farhand_protocol.model.events import ToolCall as ToolCall
    from farhand_protocol.model.events import ToolResult as ToolResult
    from farhand_protocol.model.probes import ProcessStatus as ProcessStatus
    from farhand_protocol.model.status import JobStatus as JobStatus
    from farhand_protocol.model.status import LimitStatus as LimitStatus
    from farhand_protocol.model.status import Permission as Permission
    from farhand_protocol.model.status import QueueStatus as QueueStatus
    from farhand_protocol.model.status import SessionStatus as SessionStatus
    from farhand_protocol.model.status import SnapshotStatus as SnapshotStatus
    from farhand_protocol.model.status import StoreStatus as StoreStatus
    from farhand_protocol.model.status import WorkerStatus as WorkerStatus
    from farhand_protocol.model.status import WorkspaceStatus as WorkspaceStatus

# Type checkers read the imports above. At run time a name is imported from here on first use:
# importing redis takes a third of a second, which `farhand --help` should not pay.
_EXPORTS = {
    "farhand_protocol": ["__version__"],
    "farhand.aio.batch": ["AsyncBatch"],
    "farhand.aio.client": ["AsyncClient"],
    "farhand.aio.job": ["AsyncJob"],
    "farhand.aio.session": ["AsyncSession", "AsyncShell"],
    "farhand.aio.workspace": ["AsyncWorkspace"],
    "farhand.blocking.batch": ["Batch"],
    "farhand.blocking.client": ["Client"],
    "farhand.blocking.job": ["Job"],
    "farhand.blocking.session": ["Session", "Shell"],
    "farhand.blocking.workspace": ["Workspace"],
    "farhand.results.diagnosis": ["Diagnosis", "Progress"],
    "farhand.aio.operations.doctor": ["Check"],
    "farhand.submission.config": ["profile"],
    "farhand.submission.keywords": ["JobOptions"],
    "farhand.results.result": ["BatchResult", "JobFailed", "Reply", "Result"],
    "farhand.results.junit": ["JUnitReport"],
    "farhand.results.turn": ["Turn", "TurnError"],
    "farhand.results.usage": ["Usage"],
    "farhand_protocol.model.errors": [
        *("FarhandError", "InvalidInput", "JobNotFound", "RedisFull", "RedisUnavailable"),
        *("RequestRefused", "SessionBusy", "StoreFailed", "WaitTimeout"),
    ],
    "farhand_protocol.model.events": [
        *("Event", "Finished", "Gap", "Heartbeat", "Notice"),
        *("Output", "Paused", "Resumed", "Started"),
        *("PermissionDecision", "Prompt", "ToolCall", "ToolResult"),
    ],
    "farhand_protocol.model.probes": ["ProcessStatus"],
    "farhand_protocol.model.states": ["State"],
    "farhand_protocol.model.status": [
        *("JobStatus", "LimitStatus", "Permission", "QueueStatus", "SessionStatus"),
        *("SnapshotStatus", "StoreStatus", "WorkerStatus", "WorkspaceStatus"),
    ],
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any name.
    __all__ = sorted(name for names in _EXPORTS.values() for name in names)

    def __getattr__(name):
        for module, names in _EXPORTS.items():
            if name in names:
                globals()[name] = getattr(import_module(module), name)
                return globals()[name]
        raise AttributeError(f"module 'farhand' has no attribute {name!r}")

    def __dir__():
        return __all__
