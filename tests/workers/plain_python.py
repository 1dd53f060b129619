"""What `tests.workers.ordinary` gives in a plain Python process, and so must give in every kind of worker."""

import asyncio

ANYWHERE = [
    ("exit_codes", ["fork", 20], "{0}"),
    ("exit_codes", ["spawn"], "{0}"),
    ("exit_codes", ["forkserver"], "{0}"),
    ("pool", ["fork"], "[4, 9]"),
    ("pool", ["spawn"], "[4, 9]"),
    ("process_executor", [], "[4, 9]"),
    ("terminated_at_once", [], "{-15}"),
    ("fork_that_exits", [], "3"),
    ("interrupted_fork", [], "4"),
    ("fork_with_a_loop", [], "5"),
    ("with_preexec", [], "-2"),
    ("read_input", [], "''"),
]
ON_THE_LOOP = [
    ("fork_that_exits_in_a_task", [], "3"),
    ("fork_that_exits_in_own_pool", [], "3"),
    ("piped", [], "through"),
    ("piped_under_uvloops_policy", [], "through"),
    ("alarmed", [], "timed out"),
]
THREAD_CASES = [("thread", *case) for case in ANYWHERE]
LOOP_CASES = [("loop", *case) for case in ANYWHERE + ON_THE_LOOP]
CASES = THREAD_CASES + LOOP_CASES


async def run(episode, name, *arguments, where="loop"):
    return (await episode.call("run", {"name": name, "where": where, "arguments": arguments})).text


async def assert_plain(client, cases):
    """One episode plays every case, and its worker is the same at the end."""
    async with asyncio.timeout(120), client.play(split="all") as episode:
        worker = await run(episode, "pid")
        for where, name, arguments, result in cases:
            assert await run(episode, name, *arguments, where=where) == result, (where, name, arguments)
        assert await run(episode, "pid") == worker
        assert (await episode.verify()).reward == len(cases) + 2
