"""What a process uses, from /proc."""

import os

_PAGE = os.sysconf("SC_PAGE_SIZE")


def resident(pid: int) -> tuple[int, int]:
    """Its bytes in memory, and those of them that are no file's."""
    _, resident, of_files, *_ = map(int, _read(pid, "statm").split() or "000")
    return resident * _PAGE, (resident - of_files) * _PAGE


def share_of_memory(pid: int) -> int:
    """Its bytes that are no file's on disk, with each page divided among the processes that share it."""
    return 1024 * _sum_of(_read(pid, "smaps_rollup"), b"Pss_Anon:", b"Pss_Shmem:")


def written(pid: int) -> int:
    """By itself, and by the children that it has waited for."""
    return _sum_of(_read(pid, "io"), b"write_bytes:")


def _sum_of(lines: bytes, *names: bytes) -> int:
    return sum(int(line.split()[1]) for line in lines.splitlines() if line.startswith(names))


def _read(pid: int, name: str) -> bytes:
    """Nothing, for a process that has ended."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
