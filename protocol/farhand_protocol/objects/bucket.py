"""A fleet's objects in an S3 bucket, reached with this machine's AWS_* variables."""

import os
import posixpath
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta

from obstore.store import S3Store

_ENDPOINTS = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
_CREDENTIALS = (
    *("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SKIP_SIGNATURE"),
    *("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
)
_NO_CREDENTIALS = "this machine has no AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"


class Bucket:
    def __init__(self, bucket: str, prefix: str, fleet: str, patience: float) -> None:
        endpoint = next(filter(None, map(os.environ.get, _ENDPOINTS)), "")
        has_credentials = any(map(os.environ.get, _CREDENTIALS))
        if endpoint and not has_credentials:
            # obstore would ask EC2 for the instance's role, and send that to another provider.
            raise PermissionError(_NO_CREDENTIALS)
        self.hint = "" if has_credentials else f"; {_NO_CREDENTIALS}"
        self._store = S3Store(
            bucket,
            prefix=posixpath.join(prefix, fleet),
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
