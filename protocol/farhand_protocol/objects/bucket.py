"""A fleet's objects in an S3 bucket, reached with this machine's AWS_* variables."""

import os
import posixpath
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from typing import Any

from obstore.store import S3Store

_OWN = "FARHAND_AWS_"
_ENDPOINTS = "aws_endpoint_url_s3", "aws_endpoint_url", "aws_endpoint"
_CREDENTIALS = (
    *("aws_access_key_id", "aws_web_identity_token_file", "aws_skip_signature"),
    *("aws_container_credentials_relative_uri", "aws_container_credentials_full_uri"),
)
_NO_CREDENTIALS = "this machine has no AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"


class Bucket:
    def __init__(self, bucket: str, prefix: str, fleet: str, patience: float) -> None:
        # obstore reads AWS_* itself. Jobs inherit those, but not these.
        own: Any = {
            name.removeprefix("FARHAND_").lower(): value
            for name, value in os.environ.items()
            if name.startswith(_OWN) and value
        }
        given = [own.get(it) for it in _ENDPOINTS] + [os.getenv(it.upper()) for it in _ENDPOINTS]
        if endpoint := next(filter(None, given), ""):
            own = {a: b for a, b in own.items() if a not in _ENDPOINTS} | {_ENDPOINTS[0]: endpoint}
        has_credentials = any(own.get(it) or os.getenv(it.upper()) for it in _CREDENTIALS)
        if endpoint and not has_credentials:
            # obstore would ask EC2 for the instance's role, and send that to another provider.
            raise PermissionError(_NO_CREDENTIALS)
        self.hint = "" if has_credentials else f"; {_NO_CREDENTIALS}"
        self._store = S3Store(
            bucket,
            prefix=posixpath.join(prefix, fleet),
            config=own,
            client_options={
                "allow_http": endpoint.startswith("http://"),
                "timeout": timedelta(seconds=10 * patience),
            },
            # It gives up first, so that the error has the server's own words.
            retry_config={
                "max_retries": 1000,
                "retry_timeout": timedelta(seconds=0.7 * patience),
                "backoff": {
                    "init_backoff": timedelta(seconds=patience / 300),
                    "max_backoff": timedelta(seconds=patience / 10),
                    "base": 2,
                },
            },
        )

    async def create(self) -> None:
        """A prefix needs no making, and the bucket is its owner's to make."""

    async def put(self, name: str, data: bytes) -> None:
        await self._store.put_async(name, data, use_multipart=False)

    async def get(self, name: str) -> bytes:
        return bytes(await (await self._store.get_async(name)).bytes_async())

    async def delete(self, names: Sequence[str]) -> None:
        await self._store.delete_async(names)

    async def sizes(self) -> AsyncIterator[dict[str, int]]:
        async for page in self._store.list(chunk_size=1000):
            yield {each["path"].rpartition("/")[2]: each["size"] for each in page}
