"""`episode-broker check --all`: which of Harbor's tasks have a reward that cannot be trusted."""

import asyncio
import logging
import tempfile
from pathlib import Path

from broker.cli.progress import progress_bar
from broker.console.logs import opening_log, start_logging
from broker.console.options import LogOptions
from broker.console.text import printable
from broker.episodes import EVERY_SPLIT, BrokerError
from broker.host.cpu import usable_cores
from broker.sources.harbor.audit import Finding, Outcome, audit
from broker.sources.harbor.source import HarborSource
from broker.sources.spec import SourceKind, SourceSpec


def check_all(spec: SourceSpec, split: str) -> bool:
    """Returns whether every task is free of faults."""
    if spec.kind is not SourceKind.HARBOR:
        raise BrokerError("--all needs tasks with solutions, as Harbor's are. Give harbor:PATH, or leave --all out.")
    start_logging(LogOptions(log_level="error"))
    opening_log.setLevel(logging.WARNING)  # the steps of several builds at once would say nothing
    with tempfile.TemporaryDirectory(prefix="episode-broker-") as scratch:
        findings = asyncio.run(_audit_all(spec, split or EVERY_SPLIT, Path(scratch)))
    for outcome in Outcome:
        found = sorted(each for each in findings if each.outcome is outcome)
        if found:
            print(f"{outcome}: {len(found):,}")
        if outcome.is_fault:
            for each in found:
                print(printable(f"  {each.task}: {each.detail}".rstrip()))
    return not any(each.outcome.is_fault for each in findings)


async def _audit_all(spec: SourceSpec, split: str, scratch: Path) -> list[Finding]:
    source = spec.load(scratch)
    assert isinstance(source, HarborSource)
    await source.open()
    try:
        if split not in source.splits:
            raise BrokerError(f'there is no split "{split}". There are: {", ".join(source.splits)}.')
        return await _side_by_side(source, split)
    finally:
        await source.close()


async def _side_by_side(source: HarborSource, split: str) -> list[Finding]:
    waiting = iter(source.splits[split])
    findings: list[Finding] = []
    with progress_bar("tasks", len(source.splits[split])) as bar:

        async def in_turn() -> None:
            for task in waiting:
                findings.extend(await audit(source, task))
                bar.advance(f"{sum(each.outcome.is_fault for each in findings)} at fault")

        async with asyncio.TaskGroup() as group:
            for _ in range(usable_cores()):
                group.create_task(in_turn())
    return findings
