"""What the web page draws from the journal: the chart of rewards, the tasks, their episodes and a transcript.

A process of its own keeps an index of the journal and answers, so that the broker's loop only passes text on.
"""

from typing import NamedTuple

REWARDS = "/rewards.json"
TASKS = "/tasks"
EPISODES = "/episodes"
TRANSCRIPT = "/episode"
PAGES = (TASKS, EPISODES, TRANSCRIPT)


class Question(NamedTuple):
    path: str
    query: dict[str, str]
    bundles: list[str]
    """Those that are served now. The journal may have others."""


class Answer(NamedTuple):
    status: int
    text: str
