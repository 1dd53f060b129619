"""What `episode-broker serve` can be told. Every default is here."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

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
    option,
)
from broker.episodes import DEFAULT_ADDRESS
from broker.sandbox import CONTAINER, FORK
from broker.sandbox.options import SandboxOptions
from broker.sources.spec import SourceSpec

CALL_TIMEOUT = 600.0
DRAIN_TIMEOUT = 20.0
JOB_TIMEOUT = 60.0
AGENTENV_WORKERS = 2
"""AgentEnv's steps and a bundle's verifiers run in the worker, so a single one would be the bottleneck."""
_MAX_TRANSCRIPT_KIB = 16384
"""A transcript must fit one message."""

Weight = Annotated[float, Field(ge=1e-6, le=1e6)]


def _ours_in_lower_case(sandbox: str) -> str:
    """Any other name is AgentEnv's to read."""
    return sandbox.lower() if sandbox.lower() in (CONTAINER, FORK) else sandbox


class SourceOptions(SandboxOptions):
    sandbox: Annotated[str, AfterValidator(_ours_in_lower_case)] = option(
        "", "NAME", "where AgentEnv deploys, such as local, or container or fork for no Docker"
    )
    episode_api: bool = option(False, "", "play every AgentEnv task through its episode API, none in the fast lane")
    reward: str = option("", "STEP", "the score that is the reward, or a weighted sum such as a=0.7,b=0.3")

    def as_flags(self) -> list[str]:
        """For `serve`: those of these that are not at their defaults."""
        given = self.model_dump(mode="json", include=set(SourceOptions.model_fields), exclude_defaults=True)
        flags = {f"--{name.replace('_', '-')}": value for name, value in given.items()}
        return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]


class BundleOptions(SourceOptions):
    """The flags that a bundle's table in the config may set for itself."""

    capacity: Positive | None = option(
        None, "N", "a bundle's slots, which the broker's own workers then offer (default: what the host has room for)"
    )
    workers: Count = option(
        1,
        "N",
        f"a bundle's workers; with --ray, the fewest. Unset, AgentEnv has {AGENTENV_WORKERS}, and they may grow",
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
    ray_slots: Positive = option(8, "N", "with --ray, episodes for each worker")
    ray_cpus: Annotated[float, Field(ge=0)] = option(1.0, "N", "with --ray, CPUs that each worker requests")
    ray_memory: Count = option(0, "MIB", "with --ray, memory that each worker requests")
    ray_resources: str = option("", "NAME=N,...", "with --ray, custom resources that each worker requests")


class BundleTable(BundleOptions):
    source: Annotated[str, Field(min_length=1)]
    weight: Weight | None = None
    """Its share of the rows that an export of the config trains on. The broker has no use for it."""

    @property
    def spec(self) -> SourceSpec:
        wait = self.deploy_timeout + self.warm_timeout + self.idle_timeout + self.call_timeout
        return SourceSpec(
            self.source, self.sandbox, self.reward, self.episode_api, wait, sandbox_options=self.sandbox_json()
        )

    @property
    def transcript_bytes(self) -> int:
        return self.transcript_size * 1024 if self.transcripts else 0


class JobTable(Options):
    weight: Weight = 1.0
    cap: Positive | None = None


class LeakOptions(Options):
    max_memory_growth: Positive | None = option(
        None, "MIB", "replace a worker whose memory has grown by this much (default: a quarter of its host's)"
    )


class BrokerOptions(LeakOptions, LogOptions):
    listen: Address = option(DEFAULT_ADDRESS, "HOST:PORT", "where clients and workers connect")
    web: Address | None = option(None, "HOST:PORT", "where to serve the status page and /metrics")
    total_capacity: Positive | None = option(None, "N", "most episodes at once, across bundles")
    state_dir: File | None = option(
        None, "DIR", "the journal and workers' files (default: $XDG_STATE_HOME/episode-broker/HOST-PORT-on-HOSTNAME)"
    )
    journal: bool = option(True, "", "keep the journal (default: on)")
    journal_size: Positive = option(1024, "MIB", "forget the oldest transcripts and episodes past this size")
    journal_age: Seconds = option(604800.0, "S", "forget episodes this old")
    worker_timeout: Seconds = option(30.0, "S", "give up a worker that is silent for this long")
    broker_timeout: Seconds = option(BROKER_TIMEOUT, "S", "how long the broker's own workers wait for the next broker")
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
    insecure: bool = option(False, "", "listen beyond loopback without a token, and give anybody there every role")


class ServeOptions(BundleOptions, BrokerOptions):
    bundles: dict[Name, BundleTable] = Field(default_factory=dict)
    jobs: dict[Name, JobTable] = Field(default_factory=dict)


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "episode-broker"
