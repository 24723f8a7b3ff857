"""Fetches a request's picture URLs, all at once, from the hosts that the operator has listed.

A URL may hold secrets anywhere but in its host, and an answer is not the caller's to read. aiohttp's errors
repeat both, so none of their text is passed on.
"""

import asyncio
import socket
import ssl
import string
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from urllib.parse import quote as escape
from urllib.parse import urljoin

import aiohttp
from yarl import URL

from triton_omni.api.errors import InvalidArgument, quote
from triton_omni.api.images import formats
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.jobs.intake import check_limit
from triton_omni.settings import Settings
from triton_omni.settings.addresses import with_port

_REDIRECTS, _LONGEST_URL, _CHECK_S = 5, 8192, 0.05
_CLOSING_STEPS = 10  # of the loop, in which transports notice that their sockets have shut down
_FLAG = "--allowed-image-host"
_HEADERS = {"User-Agent": "triton-omni", "Accept": "image/*, */*;q=0.1", "Accept-Encoding": "identity"}
_CAUSES: dict[type[Exception], str] = {
    aiohttp.ClientConnectorCertificateError: "its certificate is not trusted, or is for another name",
    aiohttp.ClientSSLError: "TLS failed",
    aiohttp.ClientConnectorDNSError: "the name does not resolve",
    aiohttp.ClientConnectorError: "the connection failed",
}


def fetch(fields: Mapping[bytes, str], settings: Settings, context: RequestContext) -> dict[bytes, bytes]:
    """Return the file at each URL. `fields` says where the request has each. All are checked first."""
    urls = {}
    for given, field in fields.items():
        if not settings.allowed_image_host:
            advice = f"the server fetches no URL unless {_FLAG} lists its host; send the file itself"
            raise InvalidArgument(f"{field} is a URL: {advice}")
        urls[given] = field, _allowed(given.decode(errors="surrogateescape"), f"{field} is", settings)
    loop = asyncio.new_event_loop()  # `asyncio.run` would wait for a name's lookup, which cannot be cancelled
    try:
        files = loop.run_until_complete(_fetch_all(list(urls.values()), settings, context))
    finally:
        loop.close()
    return dict(zip(urls, files, strict=True))


def _allowed(text: str, subject: str, settings: Settings, base: URL | None = None) -> URL:
    """Return the very object that the client connects to, if its host is listed."""
    if len(text) > _LONGEST_URL:
        raise InvalidArgument(f"{subject} a URL of over {_LONGEST_URL} characters")
    try:
        text = urljoin(str(base), text) if base else text
        parsed = URL(text)
        # Escapes stay as they were sent, because a signature may cover them.
        path = URL(escape(text, string.punctuation, errors="surrogateescape"), encoded=True).raw_path_qs
        url = URL(f"{parsed.origin()}{path}", encoded=True)
        host, port = (url.raw_host or "").removesuffix("."), url.port or 0
    except ValueError:
        raise InvalidArgument(f"{subject} a URL that is not valid") from None
    if url.scheme not in ("http", "https"):
        raise InvalidArgument(f"{subject} a URL that is neither http nor https")
    if "@" in parsed.raw_authority:
        raise InvalidArgument(f"{subject} a URL with a user or password: the server sends no credentials")
    address = with_port(host, port)
    names = {address, address.rpartition(":")[0]} if url.is_default_port() else {address}
    if names.isdisjoint(settings.allowed_image_host):
        raise InvalidArgument(f"{subject} a URL on {quote(address, 100)}, which {_FLAG} does not list")
    return url


@asynccontextmanager
async def _session() -> AsyncIterator[aiohttp.ClientSession]:
    sockets: list[socket.socket] = []

    def open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
        sockets.append(socket.socket(*address[:3]))
        return sockets[-1]

    tls, resolver = ssl.create_default_context(), aiohttp.ThreadedResolver()
    try:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=tls, resolver=resolver, socket_factory=open_socket, force_close=True
            ),
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            trust_env=False,
        ) as session:
            yield session
    finally:  # TLS would keep a connection until the host agrees to close it, which outlasts the loop
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        for _ in range(_CLOSING_STEPS):
            await asyncio.sleep(0)
        for each in sockets:
            each.close()


async def _fetch_all(urls: list[tuple[str, URL]], settings: Settings, context: RequestContext) -> list[bytes]:
    async with _session() as session:
        tasks = {asyncio.create_task(_in_time(session, *each, settings)): each[0] for each in urls}
        try:
            while waiting := [task for task in tasks if not task.done()]:
                context.check(f"fetching {tasks[waiting[0]]}")
                done, _ = await asyncio.wait(waiting, timeout=_CHECK_S)
                for task in filter(done.__contains__, waiting):
                    task.result()  # one failure ends them all
            return [task.result() for task in tasks]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def _in_time(session: aiohttp.ClientSession, field: str, url: URL, settings: Settings) -> bytes:
    try:
        return await asyncio.wait_for(_follow(session, field, url, settings), settings.read_timeout_s)
    except asyncio.TimeoutError:
        cause = f"it took longer than read_timeout_s, {settings.read_timeout_s:g}"
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
        known = (text for kind, text in _CAUSES.items() if isinstance(error, kind))
        cause = next(known, "the answer was cut short, or is not HTTP")
    raise InvalidArgument(f"{field} is a URL that could not be fetched: {cause}")


async def _follow(session: aiohttp.ClientSession, field: str, url: URL, settings: Settings) -> bytes:
    for _ in range(1 + _REDIRECTS):
        async with session.get(url, allow_redirects=False) as response:
            if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
                return await _read(response, field, settings)
            url = _allowed(response.headers["Location"], f"{field} is a redirect to", settings, url)
    raise InvalidArgument(f"{field} is a URL with more than {_REDIRECTS} redirects")


async def _read(response: aiohttp.ClientResponse, field: str, settings: Settings) -> bytes:
    if response.status != 200:
        raise InvalidArgument(f"{field} is a URL that could not be fetched: the status is {response.status}")
    check_limit(field, response.content_length or 0, "bytes long", settings, "max_image_bytes")
    pieces, length = [], 0
    async for piece in response.content.iter_chunked(1 << 16):  # these are decompressed
        check_limit(field, length := length + len(piece), "bytes long or more", settings, "max_image_bytes")
        pieces.append(piece)
    if not formats.readable(file := b"".join(pieces)):
        found = formats.refused(file) or "something else"
        raise InvalidArgument(f"{field} is the URL of {found}: must be {formats.ALLOWED}")
    return file
