"""How our processes start and end: one line for an error, enough descriptors, and a socket or the reason for none."""

import argparse
import gc
import io
import os
import resource
import socket
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import NoReturn

from broker.console.proxies import exempt_loopback
from broker.console.text import printable
from broker.episodes import BrokerError


def new_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=command, description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"{command} {version('episode-broker')}")
    return parser


def run_command(command: Callable[[], object]) -> NoReturn:
    # gRPC's own log would add lines of C++ detail to errors that we already explain.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    exempt_loopback()
    _fill_closed_streams()
    _print_in_utf8()
    try:
        command()
        sys.stdout.flush()
    except BrokerError as error:
        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os._exit(141)  # the reader, such as `head`, has had enough
    sys.exit(0)


def _fill_closed_streams() -> None:
    """The next file to be opened would take a closed stream's number, and with it whatever is printed."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode))


def _print_in_utf8() -> None:
    """Whatever the locale, as the logs are. Escaping what it lacks would spoil JSON."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def prepare_to_serve() -> None:
    """Call once start-up is over."""
    raise_descriptor_limit()
    # Thousands of requests in flight outlive the young generation, and make the collector walk the whole heap.
    gc.freeze()
    gc.set_threshold(50_000)


def raise_descriptor_limit() -> int:
    """Returns how many files the process may now have open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard == resource.RLIM_INFINITY:
        return sys.maxsize if soft == hard else soft
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=65535)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise BrokerError(f"cannot listen on {host}:{port}: {cause}. Choose another address with {flag}.") from None
    except (TypeError, UnicodeError):  # the name cannot even be encoded
        raise BrokerError(f'"{host}" is not a host\'s name. Choose another address with {flag}.') from None
