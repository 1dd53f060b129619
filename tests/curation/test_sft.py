"""`episode-broker sft`."""

import json
import tracemalloc

import pytest

from broker.cli.main import build_parser
from broker.episodes import BrokerError
from tests.curation.played import call, rollout, write


@pytest.fixture
def sft(tmp_path, capfd):
    def run(rollouts, *flags):
        path = tmp_path / "rollouts.jsonl"
        path.write_bytes(rollouts) if isinstance(rollouts, bytes) else write(path, rollouts)
        arguments = build_parser().parse_args(["sft", str(path), "--min-reward=0.3", *flags])
        arguments.run(arguments)
        printed = capfd.readouterr()
        return list(map(json.loads, printed.out.splitlines())), printed.err

    return run


def replies(chats):
    return [chat["messages"][-1]["content"] for chat in chats]


def test_a_turns_thoughts_words_and_calls_are_one_message(sft):
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Twice."}]}
    remark = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Now."}]}
    (first, one), (second, two) = call({"n": 2**70}, "é", "a"), call({}, "2", "b")
    played = rollout("t", 1, thought, remark, first, second, two, one)
    played["responses_create_params"] |= {"instructions": "Be brief.", "input": "Add."}
    [chat], said = sft([played])

    def called(number, arguments):
        return {"id": f"call0000{number}", "type": "function", "function": {"name": "add", "arguments": arguments}}

    calls = [called(1, {"n": 2**70}), called(2, {})]
    assert chat == {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Add."},
            {"role": "assistant", "content": "Now.", "reasoning_content": "Twice.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "call00002", "name": "add", "content": "2"},
            {"role": "tool", "tool_call_id": "call00001", "name": "add", "content": "é"},
            {"role": "assistant", "content": "Done."},
        ],
        "tools": [
            {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
        ],
    }
    assert said == "Kept 1 rollout of 1 task.\n"


@pytest.mark.parametrize(
    ("unfit", "cause"),
    [
        (rollout("u", 1, mask_sample=True), "masked"),
        (rollout("u", 1, instance_config={"mask_sample": True}), "masked"),
        ({"_ng_failure_class": "agent_run_error"}, "masked"),
        (rollout("u", 0.29), "below 0.3"),
        (rollout("t", 1, *call(b'{ "n" : 1 }', call_id="another")), "repeated"),
        (rollout("u", 1, *call(b"{oops")), "with a malformed call"),
        (rollout("u", 1, reply=" "), "in which the model says nothing"),
        (rollout("u", 1, response={"incomplete_details": {"reason": "max_output_tokens"}}), "cut off"),
        (rollout("u", 1, {"role": "user", "content": [{"type": "input_image"}]}), "with more than text and calls"),
        ({"reward": 1}, "without a transcript"),
    ],
)
def test_what_should_not_be_learned_is_left_out_by_cause(sft, unfit, cause):
    chats, said = sft([rollout("t", 0.7 - 0.4, *call({"n": 1})), unfit])
    assert len(chats) == 1 and said == f"Kept 1 rollout of 1 task. Left out: 1 {cause}.\n"


def test_the_best_of_each_task_are_kept_in_the_files_order(sft):
    rewards = {"a1": 0.5, "a2": 0.9, "a3": 0.7, "b1": 0.4, "a4": 0.7}
    played = [rollout(name[0], reward, reply=name) for name, reward in rewards.items()]
    chats, said = sft([*played, rollout("a", 0.3, reply="c1", server="other"), played[1]], "--best=2")
    assert replies(chats) == ["a2", "a3", "b1", "c1"]
    assert "1 repeated" in said and "2 past their task's best 2" in said


def test_held_out_tasks_are_warned_of(sft):
    _, said = sft([rollout(split, 1, split=split) for split in ("train", "Eval", "all")])
    assert ['"Eval", which is held out' in said, "1 of them do not tell" in said, "train" in said] == [
        True,
        True,
        False,
    ]


def test_a_file_from_windows_reads_like_a_clean_one(sft):
    lines = [json.dumps(rollout(task, 1)).encode() for task in "ab"]
    assert sft(b"\xef\xbb\xbf" + b"\r\n \r\n".join(lines)) == sft(b"\n".join(lines))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"reward": 1', "is not JSON"),
        (b'{"reply": "caf\xe9"}', "is not UTF-8"),
        (b'{"reward": NaN}', 'has no number as its "reward"'),
        (b'{"split": "train"}', 'has no number as its "reward"'),
    ],
)
def test_a_line_that_cannot_be_read_is_named_and_nothing_is_printed(sft, capfd, line, cause):
    with pytest.raises(BrokerError, match=f"rollouts.jsonl:3 {cause}"):
        sft(json.dumps(rollout("t", 1)).encode() + b"\n\n" + line)
    assert capfd.readouterr().out == ""


def test_with_nothing_left_it_says_why(sft):
    with pytest.raises(BrokerError, match=r"is left\. Left out: 2 below 0\.3, 1 masked"):
        sft([rollout("t", 0), rollout("t", 0.1), rollout("t", None)])


def test_memory_does_not_grow_with_the_size_of_the_rollouts(tmp_path, capfd):
    path = write(tmp_path / "large.jsonl", (rollout(str(number), 1, reply="x" * 100_000) for number in range(500)))
    arguments = build_parser().parse_args(["sft", str(path), "--min-reward=1"])
    tracemalloc.start()
    arguments.run(arguments)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 10 and capfd.readouterr().out.count("\n") == 500
