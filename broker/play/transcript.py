"""What the journal keeps of the texts that an episode's model read and wrote, within one cap on their bytes.

No text may crowd out those that follow. So each prompt takes at most a quarter of the cap, a quarter of the rest is set
aside for the last reply, and an output takes at most half of what is left. One that does not fit keeps both its ends.
"""

from broker.console.text import LONGEST_GAP, shortened
from broker.episodes import Task
from broker.wire import broker_pb2 as pb


def begin_transcript(first: pb.Event, task: Task, cap: int) -> None:
    """Puts the task's prompts into the episode's first entry, and the room that they leave."""
    if not cap:
        return
    system_prompt, system_size = shortened(task.system_prompt, cap // 4)
    prompt, prompt_size = shortened(task.prompt, cap // 4)
    first.texts.system_prompt = system_prompt
    first.texts.prompt = prompt
    first.seeded.transcript_room = cap - system_size - prompt_size


class Transcript:
    __slots__ = ("_for_outputs", "_for_reply", "has_reply")

    def __init__(self, room: int) -> None:
        self._for_reply = room // 4
        self._for_outputs = room - self._for_reply
        self.has_reply = False
        """A restarted broker takes the verify a second time."""

    def add_output(self, entry: pb.Event, output: str) -> None:
        room = self._for_outputs // 2
        if room >= LONGEST_GAP:
            text, size = shortened(output, room)
            entry.texts.output = text
            entry.answered.kept = size
            self._for_outputs -= size

    def add_reply(self, entry: pb.Event, reply: str) -> None:
        if self._for_reply and not self.has_reply:
            text, _ = shortened(reply, self._for_reply + self._for_outputs)
            entry.texts.reply = text
            self.has_reply = True

    def restore(self, answered: pb.Answered) -> None:
        self._for_outputs -= answered.kept
