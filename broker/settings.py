"""What `episode-broker serve` can be told. Every default is here, and everything is checked before it is used."""

import argparse
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from broker.client.link import BROKER_TIMEOUT
from broker.console.options import (
    Address,
    Count,
    File,
    LogOptions,
    Name,
    Options,
    Positive,
    Seconds,
    SecondsOrZero,
    config_path,
    option,
    read_options,
    split_address,
)
from broker.episodes import DEFAULT_ADDRESS, BrokerError
from broker.sources.spec import SourceKind, SourceSpec

DEFAULT_SLOTS = 8
CALL_TIMEOUT = 600.0
DRAIN_TIMEOUT = 20.0
JOB_TIMEOUT = 60.0
_AGENTENV_WORKERS = 2
"""AgentEnv's steps and a bundle's verifiers run in the worker, so a single one would be the bottleneck."""
_MAX_TRANSCRIPT_KIB = 16384
"""A transcript must fit one message."""
_BUNDLE_NAME = re.compile(r"[^=/:]+")


class SourceOptions(Options):
    sandbox: str = option("", "NAME", "where AgentEnv deploys, such as local, or fork for no Docker")
    episode_api: bool = option(False, "", "play every AgentEnv task through its episode API, none in the fast lane")
    reward: str = option("", "STEP", "the score that is the reward, or a weighted sum such as a=0.7,b=0.3")


class BundleOptions(SourceOptions):
    """The flags that a bundle's table in the config may set for itself."""

    capacity: Positive | None = option(
        None, "N", f"a bundle's slots, which the broker's own workers then offer (default: {DEFAULT_SLOTS} a worker)"
    )
    workers: Count = option(
        1,
        "N",
        f"worker processes for each bundle, {_AGENTENV_WORKERS} for a local AgentEnv one; with --ray, the fewest",
    )
    replay: bool = option(False, "", "calls may be repeated: rebuild lost episodes, and score recorded ones anew")
    replay_attempts: Positive = option(3, "N", "replays for an episode that keeps being lost at the same point")
    replay_timeout: Seconds = option(120.0, "S", "with --replay, how long to wait for a server that is down")
    transcripts: bool = option(True, "", "keep prompts, tools' outputs and last replies in the journal (default: on)")
    transcript_size: Annotated[Positive, Field(le=_MAX_TRANSCRIPT_KIB)] = option(
        128, "KIB", "the most of those to keep for one episode"
    )
    max_deploys: Positive | None = option(
        None, "N", "deploys in progress on one host (default: two a core for AgentEnv, else no limit)"
    )
    max_queue: Count = option(16384, "N", "queued episodes whose seeds are answered at once")
    queue_timeout: Seconds = option(7200.0, "S", "mask an episode that waits this long for a slot")
    deploy_timeout: Seconds = option(600.0, "S", "a deploy that takes this long has failed")
    outage_timeout: SecondsOrZero = option(30.0, "S", "try failed deploys again for this long; 0 masks them at once")
    call_timeout: Seconds = option(CALL_TIMEOUT, "S", "mask an episode whose tool call or scoring takes this long")
    idle_timeout: Seconds = option(1800.0, "S", "take back the slot of an episode that is unused for this long")
    warm_timeout: Seconds = option(3600.0, "S", "tear down a warm episode that is unclaimed for this long")
    max_workers: Positive | None = option(None, "N", "with --ray, the most workers (default: --workers)")
    ray_slots: Positive = option(DEFAULT_SLOTS, "N", "with --ray, episodes for each worker")
    ray_cpus: Annotated[float, Field(ge=0)] = option(1.0, "N", "with --ray, CPUs that each worker requests")
    ray_memory: Count = option(0, "MIB", "with --ray, memory that each worker requests")
    ray_resources: str = option("", "NAME=N,...", "with --ray, custom resources that each worker requests")


class BundleTable(BundleOptions):
    source: Annotated[str, Field(min_length=1)]

    @property
    def spec(self) -> SourceSpec:
        wait = self.deploy_timeout + self.warm_timeout + self.idle_timeout + self.call_timeout
        return SourceSpec(self.source, self.sandbox, self.reward, self.episode_api, wait)

    @property
    def transcript_bytes(self) -> int:
        return self.transcript_size * 1024 if self.transcripts else 0


class JobTable(Options):
    weight: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    cap: Positive | None = None


class WearOptions(Options):
    max_memory_growth: Positive | None = option(
        None, "MIB", "replace a worker whose memory has grown by this much (default: a quarter of its host's)"
    )


class BrokerOptions(WearOptions, LogOptions):
    listen: Address = option(DEFAULT_ADDRESS, "HOST:PORT", "where clients and workers connect")
    web: Address | None = option(None, "HOST:PORT", "where to serve the status page and /metrics")
    total_capacity: Positive | None = option(None, "N", "most episodes at once, across bundles")
    state_dir: File | None = option(
        None, "DIR", "the journal and workers' files (default: $XDG_STATE_HOME/episode-broker/HOST-PORT)"
    )
    journal: bool = option(True, "", "keep the journal (default: on)")
    journal_size: Positive = option(1024, "MIB", "forget the oldest transcripts and episodes past this size")
    journal_age: Seconds = option(604800.0, "S", "forget episodes this old")
    worker_timeout: Seconds = option(30.0, "S", "give up a worker that is silent for this long")
    broker_timeout: Seconds = option(BROKER_TIMEOUT, "S", "how long the broker's own workers outlive it after a crash")
    drain_timeout: Seconds = option(DRAIN_TIMEOUT, "S", "how long open episodes get after SIGTERM or drain")
    hand_over: bool = option(False, "", "on SIGTERM, end at once and leave queue and episodes to the next broker")
    job_timeout: Seconds = option(JOB_TIMEOUT, "S", "a job with no client for this long gives its slots to others")
    ray: str = option("", "ADDRESS", "launch workers on this Ray cluster")
    advertise: Address | None = option(None, "HOST:PORT", "with --ray, the address that workers dial")
    token_file: File | None = option(None, "FILE", "the clients' token (or set EPISODE_BROKER_TOKEN)")
    worker_token_file: File | None = option(None, "FILE", "the workers' token (or set EPISODE_BROKER_WORKER_TOKEN)")
    admin_token_file: File | None = option(None, "FILE", "the admin token (or set EPISODE_BROKER_ADMIN_TOKEN)")
    tls_cert: File | None = option(None, "FILE", "the broker's certificate")
    tls_key: File | None = option(None, "FILE", "its private key")
    tls_ca: File | None = option(None, "FILE", "demand a certificate from this authority of every peer")
    insecure: bool = option(False, "", "listen beyond loopback without a token")


class ServeOptions(BundleOptions, BrokerOptions):
    bundles: dict[Name, BundleTable] = Field(default_factory=dict)
    jobs: dict[Name, JobTable] = Field(default_factory=dict)


@dataclass(frozen=True)
class Settings:
    options: ServeOptions
    bundles: dict[str, BundleTable]
    """Each with the broker's own settings filled in."""


def read_settings(arguments: argparse.Namespace) -> Settings:
    options = read_options(ServeOptions, arguments)
    shared = options.model_dump(include=set(BundleOptions.model_fields), exclude_unset=True)
    path = config_path(arguments)
    bundles = {
        name: _table(shared | table.model_dump(exclude_unset=True), path.parent if path else Path())
        for name, table in options.bundles.items()
    }
    for given in arguments.sources:
        name, named, source = given.partition("=")
        if not (named and _BUNDLE_NAME.fullmatch(name)):
            name, source = SourceSpec(given).default_name, given
        if not source.strip() or not name:
            raise BrokerError(f'"{given}" is not a source. Write SOURCE or NAME=SOURCE.')
        if name in bundles:
            raise BrokerError(f'two bundles are named "{name}". Name them apart with NAME=SOURCE.')
        bundles[name] = _table(shared | {"source": source}, Path())
    if not bundles:
        raise BrokerError("there is nothing to serve. Give a SOURCE, or a --config with a [bundles.NAME] table.")
    for name, table in bundles.items():
        if table.spec.kind is SourceKind.AGENTENV and not options.ray and "workers" not in table.model_fields_set:
            bundles[name] = table.model_copy(update={"workers": _AGENTENV_WORKERS})
        if table.max_workers is not None and table.max_workers < table.workers:
            raise BrokerError(f'bundle "{name}" has more workers than max-workers. Raise max-workers.')
    if options.hand_over:
        _check_hand_over(options, bundles)
    return Settings(options, bundles)


def _check_hand_over(options: ServeOptions, bundles: dict[str, BundleTable]) -> None:
    if not options.journal:
        raise BrokerError("--hand-over leaves episodes in the journal. Drop --no-journal, or --hand-over.")
    if not split_address(options.listen)[1]:
        raise BrokerError("with --hand-over, clients must find the next broker on the same port. Give one in --listen.")
    if options.ray and not all(table.replay for table in bundles.values()):
        raise BrokerError("Ray workers end with their broker, so --hand-over would lose episodes. Add --replay.")


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "episode-broker"


def default_state_dir(address: str) -> Path:
    host, port = split_address(address)
    return state_home() / f"{host}-{port}"


def checked_source(source: str, base: Path) -> str:
    """A folder is found from `base` and named in full, so that workers find it wherever they start."""
    if SourceSpec(source).kind is not SourceKind.AGENTENV:
        return source
    folder = base / Path(source).expanduser()
    if os.path.isdir(folder):
        return str(folder.resolve())
    if "://" in source:
        raise BrokerError(f'"{source}" is not a source. A URL starts with http://, https:// or gym+http://.')
    if os.path.exists(folder) or source.startswith((".", "/", "~")):
        raise BrokerError(f"there is no folder {folder}. Give the path of a bundle's folder, which holds tasks/.")
    return source


def _table(values: dict[str, Any], base: Path) -> BundleTable:
    return BundleTable.model_validate(values | {"source": checked_source(values["source"], base)})
