"""A stream and a journal in memory."""

from collections import deque

from broker.wire import broker_pb2 as pb

END = object()


class Wire:
    """One stream between a peer and the broker. It is also the broker's connection."""

    heartbeat = 1.0
    missed = 0

    def __init__(self, peer, check=None):
        self.peer = peer
        self.up = deque()
        self.down = deque()
        self.carries_down = True
        self._check = check

    def send(self, frame, size=0):
        if self._check:
            self._check(self, frame)
        if self.carries_down:
            self.down.append(copy(frame))

    def set_heartbeat(self, heartbeat, patience=0):
        pass

    def finish(self):
        self.up = deque([END])
        self.down.append(END)
        self.carries_down = False

    def cut(self, reason):
        self.down.clear()
        self.finish()

    def drop(self, arriving=0):
        """The peer loses it. The broker may yet read some frames before it notices."""
        self.up = deque([*list(self.up)[:arriving], END])
        self.down.clear()
        self.carries_down = False


def copy(frame):
    return type(frame).FromString(frame.SerializeToString())


class Journal:
    error = ""

    def __init__(self, world):
        self.entries = []
        self.safe = 0
        self._world = world
        self._verdicts = {}

    @property
    def latest(self):
        return len(self.entries)

    def append(self, episode, event, texts=None):
        self._world.check_depth()
        event.at = self._world.now
        self.entries.append((episode, event.SerializeToString(), event.HasField("ended")))
        return self.latest

    def nudge(self):
        pass

    def verdict(self, episode):
        stored = self._verdicts.get(episode)
        return stored and pb.Event.FromString(stored).ended

    def commit(self, count=None):
        unsafe = self.entries[self.safe :][:count]
        self._verdicts.update((episode, stored) for episode, stored, ends in unsafe if ends)
        self.safe += len(unsafe)

    def crash(self):
        """Loses what is not safe, and returns the entries of each episode that is still open."""
        del self.entries[self.safe :]
        found = {}
        for episode, stored, _ in self.entries:
            if episode not in self._verdicts:
                found.setdefault(episode, []).append(pb.Event.FromString(stored))
        return found
