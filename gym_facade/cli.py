"""The `gym-facade` command."""

import argparse
from pathlib import Path

from broker.console.options import add_flags, is_loopback, read_options
from broker.console.process import new_parser, run_command
from broker.episodes import BrokerError
from gym_facade.export.options import ExportOptions
from gym_facade.options import FacadeOptions


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("gym-facade", "Serves a broker's episodes as a NeMo Gym resources server.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "serve Gym's routes for one bundle"
    serve = commands.add_parser("serve", help=summary, description=summary, allow_abbrev=False)
    add_flags(serve, FacadeOptions, tokens=["token"])
    serve.set_defaults(run=_serve)
    summary = "write a resources server that Gym launches, with its configs and rows"
    export = commands.add_parser("export", help=summary, description=summary, allow_abbrev=False)
    export.add_argument(
        "source", metavar="SOURCE", help="what `episode-broker serve` takes, its CONFIG.toml, or a bundle on --broker"
    )
    export.add_argument("root", metavar="ROOT", type=Path, help="where resources_servers/NAME goes")
    add_flags(export, ExportOptions)
    export.set_defaults(run=_export)
    return parser


def _serve(arguments: argparse.Namespace) -> None:
    from gym_facade.serve import serve

    options = read_options(FacadeOptions, arguments)
    if not (options.insecure or is_loopback(options.host)):
        raise BrokerError(
            f"{options.host} is open to other hosts, and Gym's routes take no token. Use 127.0.0.1, or pass --insecure."
        )
    serve(options)


def _export(arguments: argparse.Namespace) -> None:
    from gym_facade.export.command import export

    export(arguments.source, arguments.root, read_options(ExportOptions, arguments))


def main() -> None:
    arguments = build_parser().parse_args()
    run_command(lambda: arguments.run(arguments))
