"""The cap on what the journal keeps of one episode's texts."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from broker.episodes import Task
from broker.play.texts import TextBudget, begin_transcript
from broker.wire import broker_pb2 as pb

texts = st.builds(lambda part, times: part * times, st.text("aé漢🙂\n", max_size=8), st.integers(0, 600))


def kept(cap, system_prompt="", prompt="", outputs=(), reply="", restart_after=None):
    """The `Texts` of each entry, or None for an entry without any."""
    seeded = pb.Seeded()
    found = [begin_transcript(seeded, Task("all", 0, prompt=prompt, system_prompt=system_prompt), cap)]
    transcript = TextBudget(seeded.transcript_room)
    answers = []
    for number, output in enumerate(outputs):
        if number == restart_after:
            transcript = TextBudget(seeded.transcript_room)
            for answered in answers:
                transcript.restore(answered)
        answers.append(pb.Answered())
        found.append(transcript.add_output(answers[-1], output))
    found.append(transcript.add_reply(reply))
    return [each and pb.Texts(**each) for each in found]


def is_faithful(shown, whole):
    """It is the whole, or both its ends and the true size of what lay between."""
    cut = re.fullmatch(r"(.*)\n\[([\d,]+) bytes left out\]\n(.*)", shown, re.DOTALL)
    if not cut:
        return shown == whole
    start, left_out, end = cut.groups()
    size = len(start.encode()) + int(left_out.replace(",", "")) + len(end.encode())
    return whole.startswith(start) and whole.endswith(end) and size == len(whole.encode())


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1024, 8192), texts, texts, st.lists(texts, max_size=12), texts, st.integers(0, 12))
def test_any_episode_stays_within_its_cap_and_keeps_its_reply(cap, system, prompt, outputs, reply, restart_after):
    first, *answers, last = found = kept(cap, system, prompt, outputs, reply, restart_after)
    assert sum(len(text.encode()) for each in found if each for _, text in each.ListFields()) <= cap
    assert found == kept(cap, system, prompt, outputs, reply)
    assert is_faithful(first.system_prompt, system) and is_faithful(first.prompt, prompt)
    assert all(is_faithful(answer.output, output) for answer, output in zip(answers, outputs, strict=True) if answer)
    assert is_faithful(last.reply, reply)
    assert last.reply == reply or len(last.reply.encode()) > cap // 10


def test_an_ordinary_episode_is_kept_whole():
    outputs = [f"{number} " * 700 for number in range(30)]
    first, *answers, last = kept(128 * 1024, "s" * 4000, "p" * 4000, outputs, "r" * 20_000)
    assert (len(first.system_prompt), len(first.prompt), len(last.reply)) == (4000, 4000, 20_000)
    assert [answer.output for answer in answers] == outputs


def test_a_huge_output_leaves_room_for_those_after_it():
    _, huge, small, _ = kept(4096, outputs=["x" * 10**6, "the answer is 7"])
    assert ("bytes left out" in huge.output, small.output) == (True, "the answer is 7")


def test_without_a_cap_nothing_is_kept():
    assert kept(0, "s", "p", ["o"], "r") == [None] * 3
