"""`episode-broker episodes`: a list of the journal's episodes, or one of them as a conversation."""

import argparse
import json
import os
from pathlib import Path

from broker.cli import kept_runs
from broker.cli.journal import JournalOptions, ask, print_table, read_journal_options
from broker.cli.rollouts import Wanted, wanted_by
from broker.cli.speech import print_speech
from broker.console.options import option
from broker.console.text import printable
from broker.episodes import BrokerError
from broker.journal.episodes import list_episodes
from broker.monitor.conversation import Conversation, conversation_of
from broker.monitor.journal_rows import episode_cells, episode_row, event_rows
from broker.parsing.values import valid
from broker.wire import broker_pb2 as pb


class EpisodesOptions(JournalOptions):
    failed: bool = option(False, "", "only masked episodes")
    task: str = option("", "NAME", "only this task's, named as `tasks` names it")
    min_reward: float | None = option(None, "N", "only those that were scored at least this")
    max_reward: float | None = option(None, "N", "only those that were scored at most this")


def run(arguments: argparse.Namespace) -> None:
    options = read_journal_options(EpisodesOptions, arguments)
    if arguments.episode.strip():
        wanted = wanted_by(arguments.episode)
        run = wanted.rollout.get(kept_runs.FIELD)
        if isinstance(run, str) and not (arguments.broker or arguments.state_dir):
            options = options.model_copy(update={"state_dir": _journal_of(run)})
        _show_one(options, wanted)
    else:
        _list(options)


def _journal_of(run: str) -> Path:
    folder = kept_runs.folder_of(Path(run).name)
    if not os.path.isdir(folder):
        raise BrokerError(f"its run's journal is not in {folder}. It was played elsewhere, or has been forgotten.")
    return folder


def _list(options: EpisodesOptions) -> None:
    if options.failed and (options.min_reward, options.max_reward) != (None, None):
        raise BrokerError("a masked episode has no reward. Drop --failed, or --min-reward and --max-reward.")
    query = pb.ListEpisodesRequest(
        **options.scope(),
        task=options.task,
        failed=options.failed,
        min_reward=options.min_reward,
        max_reward=options.max_reward,
    )
    rows = [episode_row(episode) for episode in reversed(_find(options, query))]
    if options.as_json:
        for row in rows:
            print(json.dumps(row))
    elif not rows:
        print("no episodes")
    else:
        print_table([episode_cells(row) for row in rows])
        if len(rows) == options.max_rows:
            print(f"(the newest {len(rows)}; see --limit)")


def _show_one(options: EpisodesOptions, wanted: Wanted) -> None:
    found = _find(options, pb.ListEpisodesRequest(episode=valid(wanted.episode)))
    if not found:
        raise BrokerError(
            f'the journal has no episode "{wanted.episode}". Another broker played it, or it has been forgotten. '
            "With no id, this lists those that it has."
        )
    if options.as_json:
        for row in event_rows(found[0]):
            print(json.dumps(row))
        return
    _print_conversation(conversation_of(found[0]))
    if difference := wanted.difference_from(found[0].events[-1]):
        print(f"\n{printable(difference)}")


def _find(options: EpisodesOptions, query: pb.ListEpisodesRequest) -> list[pb.ListEpisodesResponse]:
    return ask(options, lambda store: list_episodes(store, query), lambda client: client.list_episodes(query))


def _print_conversation(conversation: Conversation) -> None:
    for name, fact in conversation.facts.items():
        print(f"{name:<8}{fact}")
    print()
    for turn in conversation.turns:
        print_speech(f"{turn.after:>7}  {turn.speaker:<7}  ", turn.lines)
