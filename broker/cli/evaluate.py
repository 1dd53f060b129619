"""`episode-broker eval`: a model plays a source, through a broker of its own or a running one."""

import argparse
import asyncio
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import uvloop

from broker.cli import kept_runs
from broker.cli.evaluate_options import EvalOptions
from broker.cli.progress import progress_bar
from broker.cli.rows import read_rows
from broker.cli.speech import print_speech
from broker.client import Client, private_broker
from broker.console.options import read_options
from broker.console.process import prepare_to_serve
from broker.console.text import printable
from broker.episodes import DEFAULT_MAX_STEPS, BrokerError, Catalog
from broker.evaluation import problems
from broker.evaluation.model import Server
from broker.evaluation.record import Record
from broker.evaluation.rollout import Table
from broker.evaluation.run import play_missing
from broker.evaluation.summary import Summary
from broker.rows.row import Fields
from broker.settings.reading import checked_source
from broker.sources.spec import SourceSpec


def run(arguments: argparse.Namespace) -> None:
    options = read_options(EvalOptions, arguments)
    _check(options)
    spec = SourceSpec(arguments.source if options.broker else checked_source(arguments.source, Path()))
    rows = [problems.from_row(*each) for each in read_rows(options.rows)] if options.rows else None
    server = Server(options.base_url, options.model, options.model_timeout, options.model_retries)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner, contextlib.ExitStack() as stack:
        runner.run(server.require_listening())
        record = stack.enter_context(contextlib.closing(Record(options.out))) if options.out else None
        kept_as = kept_runs.new_name("eval") if record and not options.broker else ""
        address = options.broker or stack.enter_context(_own_broker(spec, options, kept_as))
        prepare_to_serve()
        evaluation = _Evaluation(spec, options, record, kept_as)
        try:
            runner.run(evaluation.run(address, server, rows))
        finally:
            evaluation.report()
    if not evaluation.summary.scored:
        sys.exit(1)


def _check(options: EvalOptions) -> None:
    if not (options.model and options.base_url):
        raise BrokerError("say which model plays, as in --model NAME --base-url http://localhost:8000/v1.")
    if options.rows and options.split:
        raise BrokerError("--rows has the tasks, so --split would have no effect. Remove one.")
    if options.broker and (flags := options.as_flags()):
        raise BrokerError(f"the broker's own settings hold, so {flags[0]} would have no effect. Remove it.")


@contextlib.contextmanager
def _own_broker(spec: SourceSpec, options: EvalOptions, kept_as: str) -> Iterator[str]:
    """Its journal is kept for as long as an exported server's, if there is a file that points to it."""
    journal = [] if kept_as else ["--no-journal"]
    flags = [*options.as_flags(), f"--capacity={options.concurrency}", "--outage-timeout=2", "--log-level=error"]
    with private_broker(*flags, *journal, f"{spec.default_name or 'eval'}={spec.source}", keep_as=kept_as) as address:
        yield address


class _Evaluation:
    def __init__(self, spec: SourceSpec, options: EvalOptions, record: Record | None, kept_as: str) -> None:
        self.summary = Summary([], options.repeats, options.pass_reward)
        self._spec = spec
        self._options = options
        self._record = record
        self._stamp = {kept_runs.FIELD: kept_as} if kept_as else {}
        self._has_begun = False

    async def run(self, address: str, server: Server, rows: list[problems.Problem] | None) -> None:
        options = self._options
        credentials = options.credentials() if options.broker else None
        client = Client(address, job=options.job, credentials=credentials, timeout=options.broker_timeout)
        versions = {each["name"]: each["version"] for each in (await client.status())["bundles"]}
        bundle, catalog = await client.describe(self._spec.served_as(versions) if options.broker else "")
        chosen = rows[: options.tasks] if rows else problems.from_catalog(catalog, options.split, options.tasks)
        summary = self.summary = Summary(chosen, options.repeats, options.pass_reward)
        for line in self._record.earlier(chosen, options.model, versions[bundle]) if self._record else ():
            summary.add(line)
        self._has_begun = True
        table = Table(client, bundle, catalog, server, self._max_steps(catalog), self._sampling())
        with progress_bar("rollouts", len(chosen) * options.repeats, summary.scored) as bar:

            def on_end(line: Fields) -> None:
                if self._record:
                    self._record.add(line | self._stamp)
                bar.advance(summary.so_far())

            async with client:
                show = _show if options.show else None
                await play_missing(table, chosen, summary, at_once=options.concurrency, show=show, on_end=on_end)

    def report(self) -> None:
        summary = self.summary
        if not (self._has_begun and (summary.scored or summary.masks)):
            return
        lines = summary.lines()
        if self._record:
            masked = (
                f", and the masked in {self._record.failures}. Run this again to play those" if summary.masks else ""
            )
            lines.append(f"written  in {self._record.path}{masked}")
        print("\n".join(map(printable, lines)))

    def _max_steps(self, catalog: Catalog) -> int:
        given = self._options.max_steps
        return given or self._spec.max_steps({task.task_id for task in catalog.tasks}) or DEFAULT_MAX_STEPS

    def _sampling(self) -> Fields:
        return self._options.model_dump(include={"temperature", "max_tokens"}, exclude_none=True)


def _show(speaker: str, text: str) -> None:
    print_speech(f"{speaker:<8}", [printable(line.expandtabs(4)) for line in text.splitlines()] or [""])
    print(end="\n" if speaker in ("scored", "masked") else "", flush=True)
