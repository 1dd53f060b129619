"""Has the kernel answer some of a process's calls without making them. Its descendants inherit that."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Mapping

from . import kernel

FALLOCATE = {"x86_64": (285,), "aarch64": (47,)}
CHANGES_OF_USER = {
    "x86_64": (92, 93, 94, 260, 105, 106, 113, 114, 116, 117, 119),
    "aarch64": (54, 55, 143, 144, 145, 146, 147, 149, 159),
}
"""chown, setuid, setgid and setgroups, in all their forms."""

_SET_SECCOMP = 22
_FILTER = 2
_LOAD_NUMBER = 0x20
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
_WITH_ERROR = 0x00050000
_ALLOW = 0x7FFF0000


def answer(calls: Mapping[str, tuple[int, ...]], error: int) -> None:
    """`calls` are their numbers on each kind of machine. An `error` of 0 is success."""
    steps = [(_LOAD_NUMBER, 0, 0, 0)]
    for number in calls.get(os.uname().machine, ()):
        steps += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _WITH_ERROR | error)]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    kernel.prctl(_SET_SECCOMP, _FILTER, ctypes.addressof(program))
