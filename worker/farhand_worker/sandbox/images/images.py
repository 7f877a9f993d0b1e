"""A worker's images: what a name means now, and the files of the image that it meant."""

import asyncio
import hashlib
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from farhand_protocol.model.errors import FarhandError
from farhand_protocol.model.sandbox import SandboxSpec, parse_image
from farhand_worker.sandbox.images.building import BuildTools, build
from farhand_worker.sandbox.images.cache import KEY_LENGTH, ROOT, TAGS, Cache, Draft, Record
from farhand_worker.sandbox.images.dockerfile import find_bases
from farhand_worker.sandbox.images.manifests import Defaults
from farhand_worker.sandbox.images.pulling import Puller
from farhand_worker.sandbox.images.refs import Remote, read_ref
from farhand_worker.sandbox.images.sources import LAYOUT, Sources, Unreachable
from farhand_worker.sandbox.namespaces.outer import OuterNamespace
from farhand_worker.sandbox.tenant import Notify

_MOST_BASES, _TAGS_KEPT = 64, 1000


class Images:
    """Its methods raise FarhandError. `check_base` does so for one that a build may not use."""

    tools: BuildTools | None = None

    def __init__(
        self,
        folder: Path,
        limit: int,
        outer: OuterNamespace,
        sources: Sources,
        in_use: Callable[[], set[str]],
        check_base: Callable[[str], None],
    ) -> None:
        self._bases = Counter[str]()  # The keys of those that builds are using.
        self._cache = Cache(folder, limit, outer, lambda: in_use() | self._bases.keys())
        self._sources = sources
        self._puller = Puller(sources)
        self._check_base = check_base
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._asked_at: dict[str, tuple[float, str]] = {}  # With what the registry then answered.

    def root_of(self, key: str) -> Path:
        return self._cache.folder / key / ROOT

    def key_of(self, spec: SandboxSpec, digest: str, outer: OuterNamespace) -> str:
        networks = spec.build_network or spec.network, not spec.build_network and spec.allow_hosts
        content = digest, tuple(outer.users), spec.dockerfile and (spec.dockerfile, networks)
        return hashlib.sha256(ascii(content).encode()).hexdigest()[:KEY_LENGTH]

    async def resolve(self, spec: SandboxSpec, notify: Notify) -> str:
        """The image's digest, or those of a Dockerfile's bases: see `Record`."""
        with _explained(spec):
            await self._cache.load()
            if spec.image:
                return await self._resolve(spec.image, notify)
            names = await self._find_bases(spec)
        digests = [await self.resolve(SandboxSpec(name), notify) for name in names]
        return " ".join(f"{name}@{digest}" for name, digest in zip(names, digests, strict=True))

    async def get(
        self, spec: SandboxSpec, digest: str, key: str, outer: OuterNamespace, notify: Notify
    ) -> Record:
        make = partial(self._pull if spec.image else self._build, spec, digest, outer)
        title = f"image {spec.image}" if spec.image else "build"
        with _explained(spec):
            return await self._cache.get(key, make, lambda line: notify(f"{title}: {line}"))

    async def _resolve(self, name: str, notify: Notify) -> str:
        if not isinstance(source := read_ref(name), Remote):
            return await self._sources.resolve(source)
        arrived = time.monotonic()
        async with self._locks.setdefault(name, asyncio.Lock()):
            # Jobs that start together share an answer, if it was asked for after they came.
            if (asked := self._asked_at.get(name)) and asked[0] >= arrived:
                return asked[1]
            started, tags = time.monotonic(), self._read_tags()
            try:
                digest = await self._sources.resolve(source)
            except Unreachable as error:
                if tags.get(name) not in {each.digest for each in self._cache.records.values()}:
                    raise
                notify(f"image {name}: using the one that was pulled last, since {error}")
                return tags[name]
            if len(self._asked_at) > _TAGS_KEPT:
                self._asked_at.clear()
            self._asked_at[name] = started, digest
            self._note_tag(name, digest)
            return digest

    def _read_tags(self) -> dict[str, str]:
        """What each name meant last, for when its registry is away."""
        with suppress(OSError, ValueError):
            return dict(json.loads((self._cache.folder / TAGS).read_bytes()))
        return {}

    def _note_tag(self, name: str, digest: str) -> None:
        if (tags := self._read_tags()).pop(name, None) != digest:
            with suppress(OSError):
                latest = dict([*tags.items(), (name, digest)][-_TAGS_KEPT:])
                (self._cache.folder / TAGS).write_text(json.dumps(latest))

    async def _find_bases(self, spec: SandboxSpec) -> list[str]:
        assert spec.dockerfile
        if not self.tools:
            raise FarhandError("this worker offers no builds")
        for built in self._cache.records.values():
            if built.ref == spec.dockerfile:
                names = [each.rpartition("@")[0] for each in built.digest.split()]
                break
        else:
            text = await self.tools.contexts.read_dockerfile(spec.dockerfile)
            names = list(dict.fromkeys(find_bases(text).values()))
        if len(names) > _MOST_BASES:
            raise FarhandError(f"it names {len(names)} images, and the limit is {_MOST_BASES}")
        for name in names:
            self._check_base(parse_image(name, "FROM"))
        return names

    async def _pull(
        self, spec: SandboxSpec, digest: str, outer: OuterNamespace, draft: Draft
    ) -> Record:
        assert spec.image
        draft.say("pulling")
        source = read_ref(spec.image)
        digest = digest or await self._sources.resolve(source)
        return _record(spec.image, digest, await self._puller.pull(source, digest, outer, draft))

    async def _build(
        self, spec: SandboxSpec, digest: str, outer: OuterNamespace, draft: Draft
    ) -> Record:
        assert spec.dockerfile
        if not self.tools:
            raise FarhandError("this worker offers no builds")
        layouts = {}
        with ExitStack() as holding:
            for name, _, of_base in (each.rpartition("@") for each in digest.split()):
                self._check_base(name)
                key = self.key_of(base := SandboxSpec(name), of_base, outer)
                holding.enter_context(self._holding(key))
                await self.get(base, of_base, key, outer, draft.say)
                layouts[name] = self._cache.folder / key / LAYOUT
            return _record(spec.dockerfile, digest, await build(self.tools, spec, layouts, draft))

    @contextmanager
    def _holding(self, key: str) -> Iterator[None]:
        self._bases += Counter([key])
        try:
            yield
        finally:
            self._bases -= Counter([key])


def _record(ref: str, digest: str, defaults: Defaults) -> Record:
    user, workdir = ((each or "").replace("\0", "") for each in (defaults.user, defaults.workdir))
    start = {"entrypoint": defaults.entrypoint or [], "command": defaults.command or []}
    return Record("", ref, 0, defaults.variables, user, workdir, digest, start)


@contextmanager
def _explained(spec: SandboxSpec) -> Iterator[None]:
    doing = f"cannot pull the image {spec.image}" if spec.image else "cannot build its Dockerfile"
    try:
        yield
    except FarhandError as error:
        raise type(error)(f"{doing}: {error}") from None
    except OSError as error:
        raise FarhandError(f"{doing}: {error}") from None
