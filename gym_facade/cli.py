"""The `gym-facade` command."""

import argparse

from broker_console.options import add_flags, read_options
from broker_console.process import new_parser, run_command
from gym_facade.options import FacadeOptions


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("gym-facade", "Serves a broker's episodes as a NeMo Gym resources server.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "serve Gym's routes for one bundle"
    serve = commands.add_parser("serve", help=summary, description=summary, allow_abbrev=False)
    add_flags(serve, FacadeOptions)
    serve.set_defaults(run=_serve)
    return parser


def _serve(arguments: argparse.Namespace) -> None:
    from gym_facade.serve import serve

    serve(read_options(FacadeOptions, arguments))


def main() -> None:
    arguments = build_parser().parse_args()
    run_command(lambda: arguments.run(arguments))
