"""Runs a build for a user who has only one id: a change of user or owner is said to succeed, and does nothing."""

import os
import sys

from ...linux import seccomp

APT_CONFIG = 'APT::Sandbox::User "root";\n'
"""apt alone checks that it has become another user."""


def main() -> None:
    seccomp.answer(seccomp.CHANGES_OF_USER, 0)
    os.execvp(sys.argv[1], sys.argv[1:])
