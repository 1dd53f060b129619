"""Every subcommand: its name, its options and the function that runs it."""

import argparse
from collections.abc import Callable
from typing import Any

from broker.cli import admin, build, check, episodes, init, serve, sft, status, tasks, worker
from broker.cli.evaluate_options import EvalOptions
from broker.client.options import DialOptions
from broker.console.options import Options, add_flags
from broker.console.process import new_parser
from broker.settings.options import ServeOptions

_SOURCE = (
    "FILE.py, harbor:PATH, a folder or installed name (AgentEnv), http(s)://... (OpenEnv), gym+http://... "
    "or python:module:attribute"
)
_EPISODE = "a verify reply's broker_episode, FILE:LINE of Gym's rollouts, or - for such a line on standard input"
_ADMIN = ("admin_token", "token")
_WORKER = ("worker_token",)


def _evaluate(arguments: argparse.Namespace) -> None:
    from broker.cli import evaluate  # here, since the openai package takes a while to import

    evaluate.run(arguments)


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

    add("init", "write an environment to start from", init.InitOptions, init.run).add_argument(
        "folder", metavar="DIR", help="where to write it"
    )
    add("eval", "have a model play a source, and report its rewards", EvalOptions, _evaluate).add_argument(
        "source", metavar="SOURCE", help="what `serve` takes, or a bundle's name on --broker"
    )
    add("serve", "serve one or more bundles", ServeOptions, serve.run).add_argument(
        "sources", nargs="*", metavar="[NAME=]SOURCE", help=_SOURCE
    )
    add("status", "show slots, queues and workers", status.StatusOptions, status.run, _ADMIN)
    add("warm", "deploy episodes ahead of their seeds", admin.WarmOptions, admin.warm, _ADMIN).add_argument(
        "bundle", metavar="BUNDLE", help="the bundle's name"
    )
    add("drain", "let open episodes finish, then end the broker", admin.DrainOptions, admin.drain, _ADMIN)
    cancel = add("cancel", "mask an open episode, or all of a job's", DialOptions, admin.cancel, _ADMIN)
    admin.add_cancel_arguments(cancel)
    add("reload", "make the broker take up its config and its bundles' files", DialOptions, admin.reload, _ADMIN)
    add(
        "episodes", "list episodes, or show one's transcript", episodes.EpisodesOptions, episodes.run, _ADMIN
    ).add_argument("episode", nargs="?", default="", metavar="EPISODE", help=_EPISODE)
    add("tasks", "show each task's plays, rewards and masks", tasks.TasksOptions, tasks.run, _ADMIN)
    add("sft", "print the good rollouts as chat data", sft.SftOptions, sft.run).add_argument(
        "rollouts", metavar="ROLLOUTS", help="a rollouts file of `eval` or Gym"
    )
    add("worker", "add this host's slots to a broker's pool", worker.WorkerOptions, worker.run, _WORKER).add_argument(
        "source", nargs="?", default="", metavar="SOURCE", help="this host's copy (default: where the broker has it)"
    )
    add("check", "play one task of a source and report on it", check.CheckOptions, check.run).add_argument(
        "source", metavar="SOURCE", help=_SOURCE
    )
    add("build", "build a source's images ahead of time", build.BuildOptions, build.run).add_argument(
        "source",
        nargs="?",
        default="",
        metavar="SOURCE",
        help="FILE.py, harbor:PATH, or an AgentEnv bundle's folder or installed name",
    )
    return parser
