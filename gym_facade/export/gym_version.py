"""Which Gym an export is for. NeMo RL ships several, and a config for a newer one ends an older one at start-up."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from broker.episodes import BrokerError

SERIES = ("0.4", "0.5", "0.6", "0.7")
DEFAULT_SERIES = "0.7"
IN_NEMO_RL = "3rdparty/Gym-workspace/Gym"

_VERSION = re.compile(r"v?(?P<series>\d+\.\d+)(\.\d+)?(?P<unreleased>[.+-]?(rc|a|b|dev)\d*)?([.+]\S+)?", re.IGNORECASE)
_SHELL_SYNTAX = re.compile(r"""[\s'"\\$&;|<>()*?\[\]{}`]""")


@dataclass(frozen=True)
class Gym:
    series: str
    root: Path
    in_checkout: bool = False
    """The root is a checkout of Gym, from which the server then installs it."""

    def has_environment_server(self, name: str) -> bool:
        """They came during 0.7, whose early release candidates have none."""
        return self.series == "0.7" and (not self.in_checkout or (self.root / "environment_servers" / name).is_dir())

    @property
    def is_within_reach_of_nemo_rl(self) -> bool:
        """Gym 0.4 has no NEMO_GYM_EXTRA_ROOTS."""
        return self.in_checkout or self.series != "0.4"


def check_version(version: str) -> str:
    if _series(version) not in SERIES:
        raise ValueError(f"it must be one of {', '.join(SERIES)}, or a full version such as 0.5.1")
    return version


def choose_gym(asked: str, root: Path) -> Gym:
    gym = _checkout(asked, root) if _is_checkout(root) else _release(asked, root)
    if gym.series != "0.7" and _SHELL_SYNTAX.search(str(root)):
        raise BrokerError(
            f"Gym {gym.series} puts {root} into a shell command unquoted. Choose a ROOT without spaces or punctuation."
        )
    return gym


def _release(asked: str, root: Path) -> Gym:
    version = _VERSION.fullmatch(asked)
    if version and version["unreleased"]:
        raise BrokerError(
            f"Gym {asked} is on no package index, so it can only run servers that are in its checkout. "
            f"Give that as ROOT: in NeMo RL it is {IN_NEMO_RL}."
        )
    return Gym(_series(asked) or DEFAULT_SERIES, root)


def _checkout(asked: str, root: Path) -> Gym:
    found = _checkouts_series(root)
    if found in SERIES and asked and _series(asked) != found:
        raise BrokerError(f"{root} is a checkout of Gym {found}, and --gym says {asked}. Leave --gym out.")
    if found not in SERIES and not asked:
        version = f"Gym {found}" if found else "Gym that does not tell its version"
        raise BrokerError(f"{root} is a checkout of {version}. Pass --gym with the nearest of {', '.join(SERIES)}.")
    return Gym(_series(asked) or found, root, in_checkout=True)


def _series(version: str) -> str:
    parts = _VERSION.fullmatch(version)
    return parts["series"] if parts else ""


def _is_checkout(root: Path) -> bool:
    try:
        project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8-sig")).get("project")
    except (OSError, ValueError):
        return False
    return isinstance(project, dict) and project.get("name") in ("nemo-gym", "nemo_gym")


def _checkouts_series(root: Path) -> str:
    """Read as text, because an export runs none of the root's code."""
    try:
        source = (root / "nemo_gym/package_info.py").read_text(encoding="utf-8-sig")
    except (OSError, ValueError):
        return ""
    numbers = dict(re.findall(r"(?m)^(MAJOR|MINOR) *= *(\d+)", source))
    return f"{numbers['MAJOR']}.{numbers['MINOR']}" if len(numbers) == 2 else ""
