"""The server: it guards requests for a model's reply, passes others through, and counts for Prometheus."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route, Router
from starlette.types import Receive, Scope, Send

from guardrail.agent.programs import OWN_MARK
from guardrail.errors import GuardrailError, InputError
from guardrail.guard import Guard
from guardrail.monitor.spend import price_of
from guardrail.run import Run
from guardrail.server.access import Access, AccessMiddleware, Listener, is_loopback
from guardrail.server.errors import Refused
from guardrail.server.relay import ClientReply, GuardedCall, Upstream, unless_hung_up
from guardrail.server.request import RequestReader, decompressed, parse_body, read_body
from guardrail.server.settings import ServerSettings
from guardrail.sessions import apis
from guardrail.sessions.apis import HostRequest, Restriction, calls_model, route_of
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.models import split_name
from guardrail.sessions.session import HostConfig
from guardrail.sessions.stores import open_store
from guardrail.sessions.table import SessionTable
from guardrail.trajectory.messages import Json, usage_in
from guardrail.util.log import faults, logger

THREADS = 256  # a run that waits for a check or a judge takes one
RETRY_SECONDS = 60  # for which a reply is kept for the retry of a client that hung up
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)


class Missed(NamedTuple):
    """The reply to a request whose client hung up."""

    response: asyncio.Task[Json | None]
    exchange: Exchange


class Server(Listener):
    """The proxy, listening at `openai_url` and `anthropic_url`. In a `with` block it serves in a thread.

    Args:
        settings: What to guard with, and where requests go.
        port: The port to listen on. With 0, a free one.
        access: The address to listen on, and who may come in. By default, only this machine.
        routes: Starlette routes to serve under `page_url`, which has a secret in it.
        private: Put a secret in the agent's URLs too, and answer no other user of the machine.
    """

    def __init__(
        self,
        settings: ServerSettings,
        port: int = 0,
        access: Access | None = None,
        routes: Sequence[BaseRoute] = (),
        private: bool = False,
    ):
        access = access or Access()
        for parts in map(urlsplit, settings.urls):
            if parts.port == port and is_loopback(parts.hostname or ""):
                advice = "give the provider's with --openai-url or --anthropic-url"
                raise InputError(f"a provider's URL is this server's own address, port {port}; {advice}")

        self._metrics = Metrics(settings.on_run)
        self._settings = settings
        self._reader = RequestReader(settings, private, has_token=bool(access.token))
        self._notices: list[str] = []  # for the next reply to a known agent
        self._missed: dict[bytes, Missed] = {}  # by the digest of the request
        config = self._config_for(settings.guard)
        store = None
        if settings.store:
            name = "conversations"  # servers share them only if they have the same workspace, or none
            if isinstance(settings.workspace, str | os.PathLike):
                path = os.fsencode(os.path.realpath(settings.workspace))
                name += f"-{hashlib.sha256(path).hexdigest()[:16]}"
            store = open_store(settings.store, name)
        self._table = SessionTable(config, store)

        own = [
            Route("/health", self._health),
            Route("/healthz", self._health),
            Route("/metrics", self._scrape),
        ]
        api = Router(own, redirect_slashes=False, default=self._proxy, lifespan=self._lifespan)
        app = AccessMiddleware(access, routes, api, private)
        super().__init__(app, access.host, port)

        self.page_url = self.url + app.page_path
        self.url += app.api_path
        self.openai_url = f"{self.url}/v1"
        self.anthropic_url = self.url

    def notify(self, sentence: str) -> None:
        """Show `sentence` on the screen of Claude Code, Codex or opencode, in front of its next reply."""
        self._notices.append(sentence)

    @asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS, "guardrail"))
        self._upstream = Upstream(self._settings)
        try:
            yield
        finally:
            await self._upstream.close()
            await asyncio.to_thread(self._table.close, self._settings.close_runs)

    async def _health(self, _: Request) -> JSONResponse:
        store = "ok" if self._table.saved.works else "failing"
        return JSONResponse({"status": "ok", "store": store})

    async def _scrape(self, _: Request) -> Response:
        return Response(
            prometheus.generate_latest(self._metrics.registry), media_type=prometheus.CONTENT_TYPE_LATEST
        )

    async def _proxy(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if request.headers.get("upgrade", "").lower() == "websocket":  # on 426, Codex goes on over HTTP
                raise Refused(426, "a WebSocket connection cannot be guarded; use HTTP")
            self._upstream.url_for(request)
            route = None
            content = None
            if request.method == "POST":
                path = scope["path"]
                if route := route_of(path):
                    content = await read_body(request, self._settings.max_body)
                elif calls_model(path) and not self._reader.ignores_others:
                    self._table.config.cannot_guard(f"a request to …/{path.split('/')[-1]:.20}")
        except InputError as error:
            await Refused(400, f"{error}; send it straight to the provider").send_early(receive, send)
            return
        except Refused as refusal:
            await refusal.send_early(receive, send)
            return
        except ClientDisconnect:
            return

        try:
            if route and content:
                await self._guard(route, request, content, send)
            else:
                await self._upstream.pass_through(request, send, content)
        except Refused as refusal:
            await refusal.response(scope, receive, send)
        except (ClientDisconnect, asyncio.CancelledError):  # the latter when the server stops in mid-reply
            pass

    async def _guard(self, route: apis.Route, request: Request, content: bytes, send: Send) -> None:
        text = decompressed(content, request.headers.get("content-encoding"), self._settings.max_body)
        body = parse_body(text)
        guarded = None
        if body and OWN_MARK.encode() not in text:  # a judge or a reviewer is not guarded
            with self._table.config.catch_faults():
                guarded = self._reader.read(route, request, body)
        if guarded is None:
            await self._upstream.pass_through(request, send, content)
            return
        guarded.size = len(text)
        try:
            if self._settings.reload and (guard := self._settings.reload()):
                self._table.use(self._config_for(guard))
                logger().warning("guardrail.policy_reloaded", policy=guard.policy.name)
        except (GuardrailError, OSError) as error:
            logger().error("guardrail.policy_not_reloaded", error=str(error))
        self._restrict_models(guarded)

        exchange = Exchange(self._table, guarded)
        reply = ClientReply(send, route.api, guarded.body, lambda: self._take_notices(exchange))
        call = GuardedCall(exchange, self._upstream, request, content, reply)
        call.shows_progress = not self._settings.on_notice
        if exchange.config.guard.policy.rules:
            call.keep_alive = self._settings.keep_alive
        earlier = self._missed.pop(_digest(guarded, content), None) if self._missed else None
        metrics = self._metrics
        with metrics.in_flight.track_inprogress(), metrics.duration.time():
            answered = await unless_hung_up(request, self._answer(call, earlier)) or call.is_delivered
        if guarded.side != "count":
            metrics.latency.observe(call.guard_seconds)
            metrics.requests.labels(route.api, reply.status if answered else "hung_up").inc()
        if guarded.side and (usage := usage_in(call.answer)):
            metrics.tokens.inc(usage.input + usage.output)
            metrics.cost.inc(price_of(guarded.model, usage, self._table.config.guard.policy.prices) or 0)
            if self._settings.on_side_call:
                self._settings.on_side_call(guarded.model, usage)
        self._reader.await_next_turn(exchange)
        if answered:
            exchange.finish()
        else:
            self._keep_for_retry(_digest(guarded, content), call, earlier)

    def _config_for(self, guard: Guard) -> HostConfig:
        settings = self._settings
        options: Any = {
            "workspace": settings.workspace,
            "journal": settings.journal,
            "run_id": lambda given: given.run_id,
            "task_id": lambda given: given.task_id or settings.task_id,
            "tags": lambda given: {**settings.tags, **given.tags},
        }
        return HostConfig(
            guard,
            "the server",
            options,
            within=settings.shared,
            observer=self._metrics,
            policy_id=hashlib.sha256(guard.policy.model_dump_json().encode()).hexdigest()[:16],
            cache=settings.cache,
        )

    def _restrict_models(self, request: HostRequest) -> None:
        """One policy serves both providers' APIs, but a model of the one cannot answer on the other."""
        policy = self._table.config.guard.policy
        provider = "anthropic" if request.api == "anthropic" else "openai"
        cause = f"a request to the {provider} API"
        if policy.model and split_name(policy.model)[0] not in (None, provider):
            raise Refused(400, f"the policy sets `model: {policy.model}`, which cannot answer {cause}")
        if any(split_name(name)[0] not in (None, provider) for name in policy.agent_models):
            request.restrictions.append(Restriction(cause, ("switch_model",)))

    def _take_notices(self, exchange: Exchange) -> list[str]:
        request = exchange.request
        notices = exchange.take_notices()
        if request.from_known_agent and not (request.side or request.parent_name):
            notices[:0] = [self._notices.pop(0) for _ in range(len(self._notices))]
        while notices and self._settings.on_notice:
            self._settings.on_notice(notices.pop(0))
        return notices

    async def _answer(self, call: GuardedCall, earlier: Missed | None) -> None:
        """Make `call`, unless it repeats an `earlier` request whose reply the client did not wait for."""
        if earlier:
            with call.reply.kept_alive(self._settings.keep_alive):
                response = await asyncio.shield(earlier.response)
            if response:
                call.reply.take_notices = lambda: self._take_notices(earlier.exchange)
                await call.reply.send_response(response)
                return
        await call.run()

    def _keep_for_retry(self, digest: bytes, call: GuardedCall, earlier: Missed | None) -> None:
        async def missed_response() -> Json | None:
            return (earlier and await earlier.response) or await call.after_hang_up()

        def forget() -> None:
            if self._missed.get(digest) is missed:
                del self._missed[digest]

        task = asyncio.create_task(missed_response())
        missed = Missed(task, earlier.exchange if earlier else call.exchange)
        self._missed[digest] = missed
        task.add_done_callback(lambda _: task.get_loop().call_later(RETRY_SECONDS, forget))


def _digest(request: HostRequest, content: bytes) -> bytes:
    """Equal for a request and its retry, and never for two senders."""
    return hashlib.sha256(repr([request.sender, request.name]).encode() + content).digest()


class _Counted(NamedTuple):
    """How much of a run is in the metrics."""

    interventions: int
    held: int
    verdicts: set[int]
    steps: int
    tokens: int
    cost: float

    @classmethod
    def of(cls, run: Run) -> "_Counted":
        cost = run.cost or 0
        return cls(len(run.interventions), len(run.held), set(run.verdicts), run.steps, run.tokens, cost)


class Metrics:
    """A `RunObserver`, which also calls `on_run`. No label holds a text from a request."""

    def __init__(self, on_run: Callable[[Run], object] | None = None):
        self._on_run = on_run
        self._counted = WeakKeyDictionary[Run, _Counted]()
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(_Faults())
        prometheus.ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Requests for a model's reply.", "api", "status")
        self.runs = self._counter("runs", "Runs that started.")
        self.ended = self._counter("runs_ended", "Runs that ended.", "outcome")
        self.degraded_runs = self._counter("runs_degraded", "Runs that lost their workspace or journal.")
        self.steps = self._counter("steps", "Steps, abandoned ones included.")
        self.interventions = self._counter("interventions", "Actions carried out.", "rule", "action")
        self.held = self._counter("held", "Actions that were due and not carried out.", "rule", "action")
        self.verdicts = self._counter("verdicts", "Verdicts on states of the work.", "verdict")
        self.tokens = self._counter("tokens", "Tokens, the guard's own included.")
        self.cost = self._counter("cost_dollars", "Cost, where the price is known.")
        self.in_flight = prometheus.Gauge(
            "guardrail_requests_in_flight", "Requests under way.", registry=self.registry
        )
        self.latency = self._histogram("guard_seconds", "A request's time in the guard, checks included.")
        self.duration = self._histogram("request_seconds", "Time from a request to the end of its reply.")

    def opened(self, run: Run, is_new: bool) -> None:
        """What a resumed run did before was counted then."""
        self._counted[run] = _Counted.of(run)
        if is_new:
            self.runs.inc()
        if self._on_run:
            self._on_run(run)

    def changed(self, run: Run) -> None:
        before = self._counted.pop(run, None)
        if before is None:
            return
        now = _Counted.of(run)
        for made in run.interventions[before.interventions :]:
            self.interventions.labels(made.rule, made.action).inc()
        for made in run.held[before.held :]:
            self.held.labels(made.rule, made.action).inc()
        for step in now.verdicts - before.verdicts:
            verdict = run.verdicts[step]
            self.verdicts.labels(verdict.status if verdict.known else "unknown").inc()
        self.steps.inc(now.steps - before.steps)
        self.tokens.inc(now.tokens - before.tokens)
        self.cost.inc(max(now.cost - before.cost, 0))
        if run.done:
            self.ended.labels(run.outcome).inc()
        else:
            self._counted[run] = now

    def degraded(self) -> None:
        self.degraded_runs.inc()

    def _counter(self, name: str, meaning: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(f"guardrail_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> prometheus.Histogram:
        return prometheus.Histogram(f"guardrail_{name}", meaning, buckets=_SECONDS, registry=self.registry)


class _Faults(Collector):
    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily("guardrail_faults", "Faults of the guard's own.", labels=["part"])
        for part, count in {"step": 0, **faults}.items():
            family.add_metric([part], count)
        yield family
