"""A task's digest, by which a row shows that its task is still the one that it was exported from.

Exported rows hold digests, so a definition must give the same one on every host and in every release.
"""

import hashlib
import json

_PREFIX = "t-"
"""Data libraries take hex such as 0042 or 1e50 for a number."""
_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def digest_of_definition(definition: object) -> str:
    """`definition` is parsed JSON, so a file's layout and line ends do not count. Nor does the order of keys."""
    return _PREFIX + hashlib.blake2b(_CANONICAL.encode(definition).encode(), digest_size=8).hexdigest()
