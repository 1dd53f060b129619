"""Where Gym can install this package from. It is on no index, so its bare name would fetch a stranger's."""

import json
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import quote, urlsplit, urlunsplit

from broker.episodes import BrokerError

PACKAGE = "episode-broker"


def package_url(given: str) -> str:
    if not given:
        return recorded_url(distribution(PACKAGE).read_text("direct_url.json"))
    if "://" in given:
        return _public(given)
    path = Path(given).expanduser()
    if not path.exists():
        raise BrokerError(f"--package names {given}, which does not exist. Give a checkout, a wheel or a URL.")
    return path.resolve().as_uri()


def recorded_url(direct_url: str | None) -> str:
    """From the installer's record (PEP 610)."""
    if not direct_url:
        raise BrokerError(
            f"the installer did not record where {PACKAGE} came from. Pass --package with its checkout, wheel or URL."
        )
    record = json.loads(direct_url)
    url = record["url"]
    if "vcs_info" in record:
        vcs = record["vcs_info"]
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if "subdirectory" in record:
        url = f"{url}#subdirectory={record['subdirectory']}"
    return _public(url)


def _public(url: str) -> str:
    """Without a password, a token or a signature, and with nothing that an installer would expand."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise BrokerError(f"the package's URL cannot be read: {error}. Pass another with --package.") from None
    user, _, host = parts.netloc.rpartition("@")
    if user and parts.scheme.endswith("ssh"):  # an account's name, which ssh needs
        host = f"{user.partition(':')[0]}@{host}"
    rest = urlunsplit(("", "", parts.path, "", parts.fragment))
    return quote(f"{parts.scheme}://{host}{rest}", safe="%/:@+#=&[]")
