"""`EPISODE_BROKER_*` variables. Every command sees them all, so each must pass over those not meant for it."""

import os
import re
from collections.abc import Sequence

ENV_PREFIX = "EPISODE_BROKER_"
# Kubernetes gives every pod such a variable for a Service named episode-broker. None of its others has a flag's name.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://\S+:\d+")
# `episode-broker serve` can have no workers and `drain` no timeout. `gym-facade serve` and `check` cannot.
_ZERO_IS_FOR_ONE_COMMAND = ("workers", "timeout")


def variable_for(name: str) -> str:
    return ENV_PREFIX + name.upper()


def read_variable(name: str) -> str | None:
    value = os.environ.get(variable_for(name))
    if not value or (name == "port" and _SERVICE_LINK.fullmatch(value)):
        return None
    return value


def suits_another_command(name: str, value: str) -> bool:
    """Asked of a value that this command would refuse."""
    return name in _ZERO_IS_FOR_ONE_COMMAND and re.fullmatch(r"0+(\.0*)?", value.strip()) is not None


def token_file_setting(tokens: Sequence[str]) -> str | None:
    """Whose variable names the file to present, or None if the token itself is in a variable.

    To a broker, `EPISODE_BROKER_TOKEN_FILE` is the clients' token. So a variable for a command's own role beats it.
    """
    for token in tokens:
        if read_variable(f"{token}_file"):
            return f"{token}_file"
        if read_variable(token):
            return None
    return "token_file"
