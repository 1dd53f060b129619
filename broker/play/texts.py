"""What the journal keeps of the texts that an episode's model read and wrote, within one cap on their bytes.

No text may crowd out those that follow. So each prompt takes at most a quarter of the cap, a quarter of the rest is set
aside for the last reply, and an output takes at most half of what is left. One that does not fit keeps both its ends.
"""

from broker.console.text import LONGEST_GAP, shortened
from broker.episodes import Task, Texts
from broker.wire import broker_pb2 as pb


def begin_transcript(seeded: pb.Seeded, task: Task, cap: int) -> Texts | None:
    """The task's prompts. The room that they leave is noted in `seeded`."""
    if not cap:
        return None
    system_prompt, system_size = shortened(task.system_prompt, cap // 4)
    prompt, prompt_size = shortened(task.prompt, cap // 4)
    seeded.transcript_room = cap - system_size - prompt_size
    return {"system_prompt": system_prompt, "prompt": prompt}


class TextBudget:
    """Each method gives what is to be kept, or None."""

    __slots__ = ("_for_outputs", "_for_reply", "has_reply")

    def __init__(self, room: int) -> None:
        self._for_reply = room // 4
        self._for_outputs = room - self._for_reply
        self.has_reply = False
        """A restarted broker takes the verify a second time."""

    def add_output(self, answered: pb.Answered, output: str) -> Texts | None:
        room = self._for_outputs // 2
        if room < LONGEST_GAP:
            return None
        text, size = shortened(output, room)
        answered.kept = size
        self._for_outputs -= size
        return {"output": text}

    def add_reply(self, reply: str) -> Texts | None:
        if self.has_reply or not self._for_reply:
            return None
        self.has_reply = True
        text, _ = shortened(reply, self._for_reply + self._for_outputs)
        return {"reply": text}

    def restore(self, answered: pb.Answered) -> None:
        self._for_outputs -= answered.kept
