"""Leaves out of training the tasks that old rollouts show to teach nothing."""

from collections import Counter
from collections.abc import Iterator, Sequence

from broker.console.text import counted
from broker.curation.evidence import BundlesEvidence, Evidence, Rewards
from broker.episodes import BrokerError
from broker.rewards import are_same
from gym_facade.export.options import ExportOptions, band_in
from gym_facade.export.part import Part
from gym_facade.export.splits import TRAIN

_NAMED_TASKS = 8


def keep_learnable(parts: Sequence[Part], evidence: Evidence, options: ExportOptions) -> None:
    """Changes each part's tasks to train on, and adds to its notes."""
    sifted = [_Sifting(part, parts, evidence, options) for part in parts if part.splits.count(TRAIN)]
    if not any(each.has_evidence for each in sifted):
        raise BrokerError(
            f"{options.learnable} has no scored rollout of a task to train on, as the tasks now are. "
            "Play them first, as with `episode-broker eval --split train --repeats 4`."
        )
    if not any(each.kept for each in sifted):
        causes = " ".join(line for each in sifted for line in each.drops())
        raise BrokerError(f"no task is left to train on, so nothing was written. {causes}")
    for each in sifted:
        each.part.notes += each.notes()
        each.part.splits.train_on(each.kept)


class _Sifting:
    def __init__(self, part: Part, parts: Sequence[Part], evidence: Evidence, options: ExportOptions) -> None:
        self.part = part
        self._options = options
        others = [name for each in parts if each is not part for name in each.known_as]
        own = BundlesEvidence(evidence, part.known_as, others)
        self._rewards = {task: own.of(task) for task in part.splits.of(TRAIN)}
        self._causes = {task: self._why_dropped(rewards) for task, rewards in self._rewards.items()}
        self.has_evidence = any(rewards.scored for rewards in self._rewards.values())
        self.kept = [task for task, cause in self._causes.items() if not cause]

    def notes(self) -> Iterator[str]:
        yield f"Kept {len(self.kept):,} of {counted(len(self._rewards), 'task')} to train on."
        yield from self.drops()
        fewest = self._options.min_plays
        if unknown := sum(rewards.scored < fewest for rewards in self._rewards.values()):
            yield f"{unknown:,} of those kept have under {fewest} scored rollouts, too few to tell (--min-plays)."

    def drops(self) -> Iterator[str]:
        for cause, count in Counter(filter(None, self._causes.values())).most_common():
            tasks = [task for task, each in self._causes.items() if each == cause][:_NAMED_TASKS]
            named = ", ".join(f"{task.task_id or task.place} ({self._rewards[task].mean:.4g})" for task in tasks)
            more = f" and {count - len(tasks):,} more" if count > len(tasks) else ""
            yield f"Dropped {count:,} whose {cause}: {named}{more}."

    def _why_dropped(self, rewards: Rewards) -> str:
        if rewards.scored < self._options.min_plays:
            return ""
        if not self._options.band:
            return "" if rewards.differ else "reward never differed"
        low, high = band_in(self._options.band)
        if are_same(rewards.mean, min(high, max(low, rewards.mean))):
            return ""
        return f"mean reward is below {low:g}" if rewards.mean < low else f"mean reward is above {high:g}"
