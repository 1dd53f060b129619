"""The read-only web page and /metrics, under the broker's own access rules.

It shares the broker's event loop, so the page's data is made at most once a sample, however many people look.
"""

import asyncio
import base64
import contextlib
import logging
import ssl
import time
from collections.abc import AsyncIterator, Callable
from importlib.resources import files
from typing import NamedTuple

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_LATEST

from broker.console.options import is_loopback, split_address
from broker.console.process import listen
from broker.journal.writer import Journal
from broker.monitor import metrics
from broker.monitor.explorer import PAGES, REWARDS, Question
from broker.monitor.explorer.link import Explorer
from broker.monitor.history import INTERVAL, History
from broker.monitor.trouble import by_bundle
from broker.monitor.view import Overview, detail_of, overview_of
from broker.monitor.wording import clock, excerpt
from broker.parsing.values import valid
from broker.settings.options import BrokerOptions
from broker.wire import broker_pb2 as pb
from broker.wire.caller import Caller, Endpoint

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/rewards.js": ("rewards.js", "text/javascript"),
    "/dom.js": ("dom.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="episode-broker: any name, and a token as the password"'}
_ADMIN_CHALLENGE = {"WWW-Authenticate": 'Basic realm="episode-broker: any name, and the admin token as the password"'}
_NOT_THE_OWNER = "Only the user who runs the broker may read its journal. Be that user, or give the broker tokens.\n"
_NO_ADMIN_TOKEN = "The journal needs an admin token, and the broker has none. Start it with --admin-token-file.\n"
_STOP_TIMEOUT = 1.0

log = logging.getLogger(__name__)
# A malformed request is answered with 400, and is no reason for a traceback in the broker's log.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


class Gates(NamedTuple):
    """Whether a caller may read each."""

    status: Callable[[Caller], bool]
    journal: Callable[[Caller], bool]
    has_admin_token: bool


@contextlib.asynccontextmanager
async def web_page(
    address: str, status: Callable[[], pb.StatusResponse], journal: Journal, gates: Gates, options: BrokerOptions
) -> AsyncIterator[None]:
    host, port = split_address(address)
    tls = _tls(options)
    async with contextlib.AsyncExitStack() as stack:
        socket = stack.enter_context(listen(host, port, "--web"))
        listener = socket.getsockname()[:2]
        explorer = stack.enter_context(contextlib.closing(Explorer(journal)))
        page = _Page(status, explorer, gates, listener)
        server = web.Server(page.answer, access_log=None, logger=log, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=_STOP_TIMEOUT)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, socket, ssl_context=tls).start()
        sampling = asyncio.create_task(page.keep_history())
        stack.callback(sampling.cancel)
        scheme = "https" if tls else "http"
        log.info("the status page is at %s://%s:%d/", scheme, address.rpartition(":")[0], listener[1])
        yield


class _Page:
    def __init__(
        self, status: Callable[[], pb.StatusResponse], explorer: Explorer, gates: Gates, listener: Endpoint
    ) -> None:
        self._status = status
        self._explorer = explorer
        self._gates = gates
        self._listener = listener
        self._is_tokenless = gates.status(Caller("", listener))
        self._only_loopback_names = self._is_tokenless and is_loopback(listener[0])
        folder = files(__package__) / "page"
        self._files = {path: ((folder / name).read_bytes(), kind) for path, (name, kind) in _FILES.items()}
        self._history = History()
        self._sample()

    async def keep_history(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            self._sample()

    def _sample(self) -> None:
        self._latest = self._status()
        # Both are made when somebody next asks.
        self._overview: Overview | None = None
        self._data: dict[str, bytes] = {}
        self._history.add(self._latest, time.monotonic())

    async def answer(self, request: web.BaseRequest) -> web.Response:
        refusal = self._refusal(request)
        response = await self._content(request) if refusal is None else refusal
        response.headers.update(_HEADERS)
        return response

    def _refusal(self, request: web.BaseRequest) -> web.Response | None:
        # Without a token, a site that points its own name at 127.0.0.1 could otherwise read the page (DNS rebinding).
        if self._only_loopback_names and not is_loopback(_host_name(request.headers.get("Host", "localhost"))):
            return web.Response(status=403, text="Ask for this page as localhost, or give the broker a token.\n")
        caller = self._caller_of(request)
        if request.path in PAGES and not self._gates.journal(caller):
            if self._is_tokenless:
                return web.Response(status=403, text=_NOT_THE_OWNER)
            if not self._gates.has_admin_token:
                return web.Response(status=403, text=_NO_ADMIN_TOKEN)
            return web.Response(status=401, headers=_ADMIN_CHALLENGE, text="The journal needs the admin token.\n")
        if not self._gates.status(caller):
            # A prompt at each refresh would keep the page from saying that its token is refused.
            challenge = {} if request.path.endswith(".json") else _CHALLENGE
            return web.Response(status=401, headers=challenge, text="This needs the client or admin token.\n")
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, headers={"Allow": "GET, HEAD"}, text="This page is read-only.\n")
        return None

    def _caller_of(self, request: web.BaseRequest) -> Caller:
        token = _token(request.headers.get("Authorization", ""))
        peer = request.get_extra_info("peername")
        return Caller(token, self._listener, peer[:2] if peer else None)

    async def _content(self, request: web.BaseRequest) -> web.Response:
        path = request.path
        if path in (*PAGES, REWARDS):
            query = {valid(name): valid(value) for name, value in request.query.items()}
            answer = await self._explorer.ask(Question(path, query, [each.name for each in self._latest.bundles]))
            kind = "application/json" if path == REWARDS else "text/html"
            return web.Response(status=answer.status, text=answer.text, content_type=kind)
        if path == "/metrics":
            return web.Response(body=metrics.render(self._status()), headers={"Content-Type": CONTENT_TYPE_LATEST})
        if path == "/page.json":
            return web.Response(body=self._page_data(request.query.get("bundle", "")), content_type="application/json")
        if path in self._files:
            body, kind = self._files[path]
            return web.Response(body=body, content_type=kind, charset="utf-8")
        return web.Response(status=404, text="There is no such page. Start at /.\n")

    def _page_data(self, wanted: str) -> bytes:
        """Every bundle in brief, and one in full: the one that is wanted, or else the worst."""
        self._overview = self._overview or overview_of(self._latest)
        ranked = [bundle.key for bundle in self._overview.bundles]
        shown = wanted or next(iter(ranked), "")
        data = {"overview": self._overview, "interval": INTERVAL, "at": clock(self._latest.at)}
        if shown not in ranked:
            return orjson.dumps(data | {"unknown": excerpt(valid(shown))})
        if shown not in self._data:
            data["shown"] = shown
            for facts in by_bundle(self._latest):
                if facts.bundle.name == shown:
                    data |= {"detail": detail_of(facts), "history": self._history.series(shown)}
            self._data[shown] = orjson.dumps(data)
        return self._data[shown]


def _host_name(header: str) -> str:
    try:
        return split_address(header)[0]
    except ValueError:
        return header.strip("[]")


def _token(header: str) -> str:
    """A Bearer token, or the password of HTTP Basic, which is what a browser can prompt for."""
    scheme, _, value = header.partition(" ")
    if scheme.lower() == "bearer":
        return value.strip()
    if scheme.lower() != "basic":
        return ""
    try:
        return base64.b64decode(value).decode().partition(":")[2]
    except ValueError:
        return ""


def _tls(options: BrokerOptions) -> ssl.SSLContext | None:
    if not options.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(options.tls_cert, options.tls_key)
    if options.tls_ca:
        context.load_verify_locations(options.tls_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
