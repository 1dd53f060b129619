"""The broker's answers as HTTP replies. A failure is no HTTP error, which would fail the trainer's whole batch."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from starlette.responses import Response

from broker.episodes import FORFEITED, MAX_NAME_LENGTH, NO_EPISODE, Failure, Kind, Output, Verdict
from broker.rows.row import Fields, Row
from broker.rows.writing import verdict_fields
from gym_facade.bodies import dumps
from gym_facade.cookie import Cookie
from gym_facade.metrics import Metrics
from gym_facade.options import FacadeOptions
from gym_facade.posts import TEXT, reply
from gym_facade.verify_reply import Echo

TOKEN_HEADER = "X-NeMo-Gym-Session-Token"
_BODILESS_STATUSES = (204, 304)
MAX_NAMES = 256
"""Of each sort. A source may invent a name for every episode."""


class RewardNames:
    """Those of the bundle's components and scores, so that a reply that was never scored has a scored one's fields.

    NeMo RL cannot join a group in which no reply has components to the other groups, and it logs only the fields of a
    group's first reply. A facade that has lost them gives the same rewards.
    """

    def __init__(self) -> None:
        self._components: dict[str, None] = {}
        self._scores: dict[str, None] = {}

    @property
    def scores(self) -> Collection[str]:
        return self._scores.keys()

    def learn_from_seed(self, components: Collection[str]) -> None:
        """The broker's list replaces ours, which may date from before a reload."""
        if components:
            self._components.clear()
            _remember(self._components, components)

    def learn_from_verdict(self, verdict: Verdict) -> None:
        _remember(self._components, verdict.components)
        _remember(self._scores, verdict.scores)

    def with_zeros(self, unscored: Verdict) -> Verdict:
        """The verdict with each component at 0: those that the broker named in it, or else those that we have met."""
        return replace(unscored, components=dict.fromkeys(unscored.components or self._components, 0.0))


def with_components(verdict: Verdict, names: Sequence[str]) -> Verdict:
    """Just these, which still add up to the reward. With no names it stays as it is."""
    if not names:
        return verdict
    *named, rest = names
    parts = {name: verdict.components.get(name, 0.0) for name in named}
    others = [part for name, part in verdict.components.items() if name not in parts]
    return replace(verdict, components=parts | {rest: sum(others, 0.0) if verdict.components else verdict.reward})


def _remember(known: dict[str, None], names: Iterable[str]) -> None:
    for name in names:
        if len(known) < MAX_NAMES and len(name) <= MAX_NAME_LENGTH:
            known[name] = None


class Replies:
    def __init__(self, options: FacadeOptions, metrics: Metrics) -> None:
        self.names = RewardNames()
        self._options = options
        self._metrics = metrics
        self._components = [name.strip() for name in options.components.split(",") if name.strip()]

    def seeded(self, row: Row, cookie: Cookie) -> Response:
        fields: Fields = {}
        if row.typed:
            fields["resources_session_id"] = row.fields["resources_session_id"]
        if self._options.mcp:
            fields["resources_tools" if row.typed else "mcp"] = {
                "server_name": mcp_server_name(self._options),
                "url_path": "/mcp",
                "transport": "http",
                "headers": {TOKEN_HEADER: cookie.episode},
            }
        return reply(dumps(fields), cookie)

    def failed_seed(self, failure: Failure, row: Row, cookie: Cookie) -> Response:
        if self._options.masked_as_error:
            return self._error(Verdict(failure=failure), cookie.after(failure))
        return self.seeded(row, cookie.after(failure))

    def failed_call(self, failure: Failure, cookie: Cookie) -> Response:
        text = failure_output(failure, cookie.episode).text
        return reply(text.encode(), cookie.after(failure), 502 if self._options.masked_as_error else 200, TEXT)

    def verdict(self, verdict: Verdict, echo: Echo, cookie: Cookie | None) -> Response:
        self.names.learn_from_verdict(verdict)
        is_forfeit = verdict.extra == FORFEITED and verdict.reward == 0
        if verdict.failure is None and not is_forfeit:
            return reply(echo.with_verdict(with_components(verdict, self._components), _episode_of(cookie)), cookie)
        if verdict.failure and self._options.masked_as_error:
            return self._error(verdict, cookie)
        if verdict.failure:
            self._metrics.count_masked(verdict.failure.kind)
        unscored = with_components(self.names.with_zeros(verdict), self._components)
        return reply(echo.with_verdict(unscored, _episode_of(cookie), self.names.scores), cookie)

    def _error(self, masked: Verdict, cookie: Cookie | None) -> Response:
        assert masked.failure
        self._metrics.count_masked(masked.failure.kind)
        fields = verdict_fields(Verdict(failure=masked.failure, version=masked.version), _episode_of(cookie))
        del fields["reward"]
        return reply(dumps(fields), cookie, 502)


def output_reply(output: Output, cookie: Cookie | None) -> Response:
    """With the status and media type of the Gym server that answered, if one did and they can be passed on."""
    status = output.status
    would_lose_text = status in _BODILESS_STATUSES and output.text
    if would_lose_text or not 200 <= status < 600:
        status = 200
    media_type = output.media_type.strip(" ")
    fits_a_header = media_type and media_type.isascii() and media_type.isprintable()
    return reply(output.text.encode(), cookie, status, media_type.encode() if fits_a_header else TEXT)


def failure_output(failure: Failure, episode: str) -> Output:
    """What the model is told of a masked episode."""
    tag = unreachable_tag(episode) if failure.kind == Kind.BROKER_UNREACHABLE else f"[{failure.kind}]"
    return Output(f"The environment failed, and this episode is over. {tag} {failure.reason}", is_error=True, done=True)


def unreachable_tag(episode: str) -> str:
    """The one failure that the broker may not know of. A caller that drops our cookies still shows it at verify."""
    return f"[unreachable {hashlib.blake2b(episode.encode(), digest_size=6).hexdigest()}]"


def mcp_server_name(options: FacadeOptions) -> str:
    return options.bundle or "episode_broker"


def _episode_of(cookie: Cookie | None) -> str:
    return cookie.episode if cookie else NO_EPISODE
