"""Every subcommand: its name, its options and the function that runs it."""

import argparse
from collections.abc import Callable
from typing import Any

from broker.cli import admin, cancel, check, episodes, serve, status, tasks, warm, worker
from broker.client.options import DialOptions
from broker.console.options import Options, add_flags
from broker.console.process import new_parser, run_command
from broker.settings import ServeOptions

_SOURCE = "a folder or installed name (AgentEnv), http(s)://... (OpenEnv), gym+http://... or python:module:attribute"
_EPISODE = "a verify reply's broker_episode, FILE:LINE of Gym's rollouts, or - for such a line on standard input"
_ADMIN = ("admin_token", "token")
_WORKER = ("worker_token",)


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("episode-broker", "One shared pool of RL environment episodes.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, summary: str, model: type[Options], run: Callable[[Any], None], tokens: tuple[str, ...] = ()
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_flags(command, model, tokens)
        command.set_defaults(run=run)
        return command

    add("serve", "serve one or more bundles", ServeOptions, serve.run).add_argument(
        "sources", nargs="*", metavar="[NAME=]SOURCE", help=_SOURCE
    )
    add("status", "show slots, queues and workers", status.StatusOptions, status.run, _ADMIN)
    add("warm", "deploy episodes ahead of their seeds", warm.WarmOptions, warm.run, _ADMIN).add_argument(
        "bundle", metavar="BUNDLE", help="the bundle's name"
    )
    add("drain", "let open episodes finish, then end the broker", admin.DrainOptions, admin.drain, _ADMIN)
    cancel.add_arguments(add("cancel", "mask an open episode, or all of a job's", DialOptions, cancel.run, _ADMIN))
    add("reload", "make the broker take up its config and its bundles' files", DialOptions, admin.reload, _ADMIN)
    add(
        "episodes", "list episodes, or show one's transcript", episodes.EpisodesOptions, episodes.run, _ADMIN
    ).add_argument("episode", nargs="?", default="", metavar="EPISODE", help=_EPISODE)
    add("tasks", "show each task's plays, rewards and masks", tasks.TasksOptions, tasks.run, _ADMIN)
    add("worker", "add this host's slots to a broker's pool", worker.WorkerOptions, worker.run, _WORKER).add_argument(
        "source", nargs="?", default="", metavar="SOURCE", help="this host's copy (default: where the broker has it)"
    )
    add("check", "play one task of a source and report on it", check.CheckOptions, check.run).add_argument(
        "source", metavar="SOURCE", help=_SOURCE
    )
    return parser


def main() -> None:
    arguments = build_parser().parse_args()
    run_command(lambda: arguments.run(arguments))
