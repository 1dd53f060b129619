"""The bundles that the broker serves: the settings and catalog of each version of each, and their results."""

import contextlib
import math
import weakref
from collections.abc import Iterable
from dataclasses import replace

from broker.core.results import Results
from broker.episodes import MAX_NAME_LENGTH, BrokerError, Catalog, TaskIndex, choose_bundle
from broker.pool.limits import Limits
from broker.pool.pool import Pool
from broker.pool.sizing import FIRST_SLOTS
from broker.settings.options import BundleTable
from broker.sources.reward import Reward
from broker.sources.spec import SourceKind
from broker.sources.versions.version import Version
from broker.wire import broker_pb2 as pb
from broker.wire import codec
from broker.wire.pages import Gathered

MAX_COMPONENTS = 64


class Served:
    """One version of a bundle. Its source is `version.spec`: the table is the bundle's, and may name a later one."""

    def __init__(self, name: str, table: BundleTable, version: Version, results: Results, pool: Pool) -> None:
        self.name = name
        self.table = table
        self.version = version
        self.version_name = version.name
        self.pooled = pool.add_bundle(name, _limits(table, Catalog()))
        self.own_settings: frozenset[str] = frozenset()
        """The settings that its table in the config has for itself, on which a flag has no effect."""
        self.results = results
        """Of all the bundle's versions."""
        self.index: TaskIndex | None = None
        """None until the first worker is ready."""
        self.catalog_digest = ""
        self.components: list[str] = []
        """The names of its rewards' components, from `--reward`, the catalog and the verdicts so far."""
        self.retiring = False
        self.on_trial = False
        """A start or a reload waits to see whether it can start. Meanwhile it takes no new episodes."""
        self._pool = pool
        self._digest = version.digest
        self._gathering = weakref.WeakValueDictionary[str, Gathered]()
        """By catalog digest, so that workers that start together fill one copy. It goes when they do."""
        with contextlib.suppress(BrokerError):  # not every source reads it so, and one that does says what is wrong
            reward = Reward.parse(version.spec.reward)
            self.learn_components(reward.weights if reward.weighted else ())

    @property
    def replay_attempts(self) -> int:
        return self.table.replay_attempts

    @property
    def any_tool(self) -> bool:
        return self.index is not None and self.index.catalog.any_tool

    @property
    def is_gym_server(self) -> bool:
        return self.version.spec.kind is SourceKind.GYM

    @property
    def wants_whole(self) -> bool:
        return self.index is None or self.index.catalog.whole_rows

    @property
    def is_in_use(self) -> bool:
        """It has an episode or a slot."""
        return bool(self.pooled.held or self.pooled.accounts)

    def configure(self, table: BundleTable, own_settings: Iterable[str]) -> None:
        self.table = table
        self.own_settings = frozenset(own_settings)
        self.retiring = False
        self._set_limits()

    def retire(self) -> None:
        """It takes no new episodes, and goes when its own have ended."""
        self.retiring = True

    def gather(self, page: pb.Page) -> Gathered | None:
        """The tasks so far of the page's catalog, unless the bundle has its tasks."""
        if self.index is not None:
            return None
        gathered = self._gathering.setdefault(page.catalog_digest, Gathered())
        gathered.add(page.start, page.tasks)
        return gathered

    def accept_copy(self, ready: pb.Ready, gathered: Gathered | None) -> TaskIndex | None:
        """The bundle's tasks, unless this worker's copy differs from ours. The first worker's catalog becomes ours."""
        if self._digest not in ("", ready.digest):
            return None
        if self.index is None:
            catalog = codec.decode_catalog(ready.catalog)
            self.index = TaskIndex(replace(catalog, tasks=tuple(gathered.tasks)) if gathered else catalog)
            self._digest = ready.digest
            self.learn_components(self.index.catalog.components)
            self._set_limits()
        self.catalog_digest = self.catalog_digest or ready.catalog_hash
        return self.index if ready.catalog_hash in ("", self.catalog_digest) else None

    def learn_components(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.components and len(self.components) < MAX_COMPONENTS and len(name) <= MAX_NAME_LENGTH:
                self.components.append(name)

    def _set_limits(self) -> None:
        self._pool.set_limits(self.pooled, _limits(self.table, self.index.catalog if self.index else Catalog()))


class Bundles(dict[str, Served]):
    """The current version of each, which new episodes get."""

    def named(self, name: str) -> Served:
        """No name means the only bundle, leaving aside those that have been removed."""
        if name in self:
            return self[name]
        offered = [each for each, served in self.items() if not served.retiring]
        return self[choose_bundle(name, offered or self)]


def _limits(table: BundleTable, catalog: Catalog) -> Limits:
    return Limits(
        capacity=table.capacity or math.inf,
        slots=table.capacity or FIRST_SLOTS,
        max_queue=table.max_queue,
        queue_timeout=table.queue_timeout,
        deploy_timeout=table.deploy_timeout + catalog.own_timeout,
        call_timeout=table.call_timeout + catalog.own_timeout,
        idle_timeout=table.idle_timeout,
        warm_timeout=table.warm_timeout,
        max_deploys=table.max_deploys,
        outage_timeout=table.outage_timeout,
        in_groups=catalog.in_groups,
    )
