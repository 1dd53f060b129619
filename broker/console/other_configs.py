"""What a command takes from a config that was written for another, as `EPISODE_BROKER_CONFIG` names one for them all.

A config is known by its keys, which are held against the commands' own options. Those lie above this module and in both
packages, so they are named here, and are loaded only for a config with a key that the command lacks.
"""

from collections.abc import Mapping, Sequence, Set
from pkgutil import resolve_name
from typing import Any, Literal

from broker.console.variables import read_variable

_BROKER = "broker.settings.options:ServeOptions"
_DIALLERS = ("gym_facade.options:FacadeOptions", "broker.cli.worker:WorkerOptions")
_WAY_TO_BROKER = ("broker", "broker_timeout", "token_file", "tls_ca", "tls_cert", "tls_key")
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def written_for(keys: Set[str], own: Set[str]) -> Literal["broker", "dialler", "this command"]:
    """`own` are the keys of the command that asks. A config that fits no other is its own, and is checked as such."""
    if keys <= own:
        return "this command"
    brokers = _keys_of(_BROKER)
    diallers = _keys_of(*_DIALLERS)
    if keys <= diallers:
        return "dialler"
    if (keys - own) & (brokers - diallers) and not keys & (diallers - brokers):
        return "broker"
    return "this command"


def _keys_of(*models: str) -> set[str]:
    return {key for model in models for key in resolve_name(model).model_fields}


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
