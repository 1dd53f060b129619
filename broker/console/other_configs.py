"""What a command takes from a config that was written for another, as `EPISODE_BROKER_CONFIG` names one for them all.

The facade does not import the broker's settings, nor the broker the facade's, so a config is known by its keys.
"""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from broker.console.variables import read_variable

BROKER_KEYS = frozenset({
    "admin_token_file", "advertise", "bundles", "call_timeout", "capacity", "deploy_timeout", "episode_api",
    "hand_over", "idle_timeout", "job_timeout", "jobs", "journal", "journal_age", "journal_size", "listen",
    "max_deploys", "max_queue", "max_workers", "outage_timeout", "queue_timeout", "ray", "ray_cpus", "ray_memory",
    "ray_resources", "ray_slots", "replay", "replay_attempts", "replay_timeout", "reward", "sandbox", "total_capacity",
    "transcript_size", "transcripts", "warm_timeout", "web", "worker_timeout", "worker_token_file",
})  # fmt: skip
"""Settings that the broker has, and neither a facade nor a worker."""
DIALLER_KEYS = frozenset({"broker", "bundle", "host", "job", "masked_as_error", "max_held", "mcp", "port", "slots"})
"""Settings that a facade or a worker has, and not the broker."""
SHARED_KEYS = frozenset({
    "broker_timeout", "drain_timeout", "insecure", "log_json", "log_level", "max_memory_growth", "state_dir", "tls_ca",
    "tls_cert", "tls_key", "token_file", "workers",
})  # fmt: skip

_WAY_TO_BROKER = ("broker", "broker_timeout", "token_file", "tls_ca", "tls_cert", "tls_key")
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def is_brokers(keys: Set[str], known: Set[str]) -> bool:
    """`known` are the keys of the command that asks."""
    return bool((keys - known) & BROKER_KEYS) and not keys & DIALLER_KEYS and "listen" not in known


def is_diallers(keys: Set[str], known: Set[str]) -> bool:
    """Whether it is a facade's or a worker's, and not that of the command that asks."""
    return bool(keys - known) and keys <= DIALLER_KEYS | SHARED_KEYS


def from_diallers(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in _WAY_TO_BROKER if key in config}


def from_brokers(config: Mapping[str, Any], tokens: Sequence[str]) -> dict[str, Any]:
    """The options that reach the broker which runs on `config`, with the first of `tokens` that it has."""
    found = {"broker": _address(config), "token_file": _token_file(config, tokens), "tls_ca": config.get("tls_cert")}
    if "tls_ca" in config:  # it demands a certificate, and its own is the one at hand
        found["tls_cert"] = config.get("tls_cert")
        found["tls_key"] = config.get("tls_key")
    return {key: value for key, value in found.items() if value is not None}


def _address(config: Mapping[str, Any]) -> Any:
    listen = read_variable("listen") or config.get("listen")
    host, _, port = str(listen).strip().rpartition(":")
    if host in _LOOPBACK_FOR:
        return config.get("advertise") or f"{_LOOPBACK_FOR[host]}:{port}"
    return listen


def _token_file(config: Mapping[str, Any], tokens: Sequence[str]) -> Any:
    for token in tokens:
        if read_variable(token):
            return None
        if f"{token}_file" in config:
            return config[f"{token}_file"]
    return None
