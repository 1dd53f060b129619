"""A real second user of this host, which only root can become."""

import os
import shutil

import pytest

UID = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")

# It may read any file, since the checkout and pytest's folders may be root's alone. It may write none of root's.
_MAY_READ = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
AS_OTHER_USER = (shutil.which("setpriv"), f"--reuid={UID}", f"--regid={UID}", "--clear-groups", *_MAY_READ)
"""Goes before a command."""
