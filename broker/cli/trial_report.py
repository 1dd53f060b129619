"""What `episode-broker check` saw in a trial, and the lines that it prints."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from broker.episodes import Catalog, Output, Task, TaskIndex, Tool, Verdict
from broker.sources.script import Call


@dataclass
class Playthrough:
    tools: Sequence[Tool]
    first_observation: str | None = None
    """Only an OpenEnv server has one."""
    calls: list[tuple[Call, Output]] = field(default_factory=list)
    verdict: Verdict | None = None
    """None unless it was scored."""


@dataclass
class TrialReport:
    catalog: Catalog
    task: Task | None = None
    plays: list[Playthrough] = field(default_factory=list)
    timings: dict[str, list[float]] = field(default_factory=dict)
    """Seconds for each `open`, `deploy`, `call`, `score` and `close`."""
    lanes: str = ""
    """How a play through the episode API compared, for a task that takes the fast lane."""
    problems: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """The task was played and scored. A source need not be deterministic."""
        return not self.problems

    def compare_with_episode_api(self, other: "TrialReport") -> None:
        """Only what each lane gave twice alike can be held against the other."""
        if not other.ok:
            self.problems += [f"through the episode API, {problem}" for problem in other.problems]
            return
        unsteady = {*_differences(*self.plays), *_differences(*other.plays)}
        differences = [each for each in _differences(self.plays[0], other.plays[0]) if each not in unsteady]
        if differences:
            self.problems.append(f"the lanes differ in {', '.join(differences)}. Pass --episode-api, and report it.")
            return
        apart = f", apart from what differs between any two plays ({', '.join(sorted(unsteady))})" if unsteady else ""
        self.lanes = f"the episode API gave the same tools, outputs and scores{apart}, with {_means(other.timings)}"

    def lines(self) -> list[str]:
        rows = [("splits", _splits(self.catalog))]
        if self.task is not None and self.task.split:
            rows.append(("task", f"{self.task.place} {self.task.task_id}"))
        if self.task is not None and self.task.lane:
            rows.append(("lane", self.task.lane))
        if self.plays:
            rows += _described(self.plays[0])
        rows.append(("timings", _means(self.timings)))
        if len(self.plays) == 2 and self.plays[1].verdict is not None:
            rows.append(("replay", _determinism(*self.plays)))
        if self.lanes:
            rows.append(("lanes", self.lanes))
        rows += [("problem", problem) for problem in self.problems]
        return [f"{label:<8} {' '.join(text.split())}" for label, text in rows]


def _splits(catalog: Catalog) -> str:
    if catalog.whole_rows and not catalog.tasks:
        return "none: each row is its own task"
    return ", ".join(f"{name} ({len(tasks)})" for name, tasks in TaskIndex(catalog).splits.items())


def _described(play: Playthrough) -> list[tuple[str, str]]:
    rows = [("tools", ", ".join(tool.name for tool in play.tools) or "none")]
    if play.first_observation is not None:
        rows.append(("reset", _shortened(play.first_observation)))
    for (name, arguments), output in play.calls:
        text = _shortened(output.text)
        if output.is_error:
            text = f"error: {text}"
        rows.append(("call", f"{name} {arguments.decode()} -> {text}"))
    if play.verdict is not None:
        text = f"reward {play.verdict.reward:g}"
        for label, numbers in (("components", play.verdict.components), ("scores", play.verdict.scores)):
            if numbers:
                text += f"; {label} {', '.join(f'{name}={number:g}' for name, number in sorted(numbers.items()))}"
        rows.append(("verdict", text))
    return rows


def _shortened(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:77]}..."


def _means(timings: dict[str, list[float]]) -> str:
    return ", ".join(f"{step} {1000 * sum(each) / len(each):,.1f} ms" for step, each in timings.items())


def _differences(first: Playthrough, second: Playthrough) -> list[str]:
    differences = [
        f"the output of {call[0]}"
        for (call, mine), (_, theirs) in zip(first.calls, second.calls, strict=False)
        if mine != theirs
    ]
    if first.first_observation != second.first_observation:
        differences.insert(0, "the reset's observation")
    if first.tools != second.tools:
        differences.append("the tools")
    if first.verdict and second.verdict and first.verdict.reward != second.verdict.reward:
        differences.append("the reward")
    if first.verdict and second.verdict and first.verdict.scores != second.verdict.scores:
        differences.append("the scores")
    return differences


def _determinism(first: Playthrough, second: Playthrough) -> str:
    differences = [each for each in _differences(first, second) if each != "the scores"]  # replay compares no scores
    if differences:
        return (
            f"not deterministic: two plays of the same calls differed in {', '.join(differences)}. Leave --replay off."
        )
    answered = sum(not output.is_error for _, output in first.calls)
    reset = "" if first.first_observation is None else "the reset's observation, on "
    return (
        f"looks deterministic: two plays agreed on {reset}the reward and on {len(first.calls)} call(s), {answered} "
        "without error. That is one task with made-up arguments, so it is a hint and no proof."
    )
