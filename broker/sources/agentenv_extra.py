"""Whether an AgentEnv that we accept is installed. That is asked without importing it, which another may not bear."""

from importlib import metadata

from packaging.specifiers import SpecifierSet

from broker.episodes import BrokerError

ACCEPTED = SpecifierSet(">=0.9.1364,<0.10")
"""As in the `agentenv` extra, which not every installation has gone through."""
_FIX = 'Install this package again with its "agentenv" extra.'


def require_agentenv(source: str) -> None:
    try:
        installed = metadata.version("agentenv-framework")
    except metadata.PackageNotFoundError:
        raise BrokerError(f'"{source}" is read as an AgentEnv bundle, and AgentEnv is not installed. {_FIX}') from None
    if not ACCEPTED.contains(installed, prereleases=True):
        raise BrokerError(f"agentenv-framework is {installed}, and bundles need {ACCEPTED}. {_FIX}")
