"""The users that a Dockerfile adds, for the sake of their homes. A server is root in name whatever its `USER`."""

import argparse
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NoReturn

from broker.sandbox.fork.steps import CannotFollow, Step, make_folder, resolved

_NO_HOME = "/nonexistent"
_HOMES = {
    "root": "/root",
    "0": "/root",
    "nobody": _NO_HOME,
    "65534": _NO_HOME,
    "www-data": "/var/www",
    "33": "/var/www",
}
_IDLE_WITH_A_VALUE = (
    *("-c", "-e", "-f", "-g", "-G", "-K", "-p", "-s"),
    *("--comment", "--gecos", "--gid", "--groups", "--ingroup", "--key", "--password", "--shell"),
)
_IDLE_SWITCHES = (
    *("-D", "-l", "-N", "-o", "-q", "-r", "-S", "-U", "--disabled-login", "--disabled-password", "--group"),
    *("--no-log-init", "--no-user-group", "--non-unique", "--quiet", "--user-group"),
)


class _Parser(argparse.ArgumentParser):
    """Of `useradd`, and of Debian's and Alpine's `adduser`."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("name")
        self.add_argument("group", nargs="?")
        self.add_argument("--uid", "-u")
        self.add_argument("--home", "--home-dir", "-d", "-h")
        self.add_argument("--create-home", "-m", action="store_true")
        self.add_argument("--no-create-home", "-M", "-H", action="store_true")
        self.add_argument("--system", action="store_true")
        self.add_argument(*_IDLE_WITH_A_VALUE, dest="idle")
        self.add_argument(*_IDLE_SWITCHES, dest="idle", action="store_true")

    def error(self, message: str) -> NoReturn:
        raise CannotFollow(f"this user cannot be added ({message}). Leave that out")


class Users:
    def __init__(self) -> None:
        self.home = _HOMES["root"]
        """Of the last `USER`."""
        self.is_root = True
        self._homes = dict(_HOMES)
        """By name and by number."""
        self._knows_every_number = True

    def add(self, program: str, words: Sequence[str]) -> Iterator[Step]:
        user = _Parser().parse_intermixed_args(words)
        if user.group:  # `adduser NAME GROUP` only joins a group
            return
        is_adduser = program == "adduser"
        home = user.home or (_NO_HOME if is_adduser and user.system else f"/home/{user.name}")
        self._homes[user.name] = home
        if user.uid:
            self._homes.setdefault(user.uid, home)
        else:
            self._knows_every_number = False
        if (user.create_home or is_adduser) and not user.no_create_home and home != _NO_HOME:
            yield make_folder(resolved(PurePosixPath("/"), home))

    def become(self, user_and_group: str) -> None:
        user = user_and_group.partition(":")[0]
        has_no_entry = user.isdecimal() and self._knows_every_number
        if user not in self._homes and not has_no_entry:
            raise CannotFollow(
                f'the home of the user "{user}" is not known. Add the user first, as in RUN useradd -m -u 1000 app'
            )
        self.home = self._homes.get(user, "/")
        self.is_root = user in ("root", "0")


def hides_from_others(mode: str) -> bool:
    """Whether `chmod MODE` may leave a file readable by its owner, and not by everybody."""
    return int(mode[-1]) < 4 if mode.isdecimal() else bool(re.search(r"(^|,|[oa][ug]*)(-\w*r|=(?!\w*r))", mode))
