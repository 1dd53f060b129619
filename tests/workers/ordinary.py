"""Environment code as people write it, served as `python:tests.workers.ordinary:Ordinary`.

The tool `run` runs the function of this module that it is given, on the loop or in a thread, and answers with its
result. `raise` raises now, or arranges for the episode to raise later. The reward is the number of calls that returned.
"""

import asyncio
import builtins
import inspect
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from broker.episodes import Catalog, Output, Task, Tool, Verdict
from broker.sources import Episode, Source, parse_arguments

SOURCE = "python:tests.workers.ordinary:Ordinary"
FORK = multiprocessing.get_context("fork")
FOR_EVER = 3600
ERRORS = ("SystemExit", "KeyboardInterrupt", "GeneratorExit", "CancelledError", "BaseExceptionGroup")

kept = []
own_pool = ThreadPoolExecutor(1)


def note(word):
    with Path(os.environ["COUNTING_DIR"], "events").open("a") as events:
        print(word, file=events)


def error_named(name):
    if name == "BaseExceptionGroup":
        return BaseExceptionGroup("several", [SystemExit(3)])
    return asyncio.CancelledError() if name == "CancelledError" else getattr(builtins, name)()


def throw(name):
    raise error_named(name)


async def throw_in_task(name):
    throw(name)


class Ordinary(Source):
    async def open(self):
        return Catalog([Task("all", index, name) for index, name in enumerate(("sound", *ERRORS))])

    async def start(self, task):
        if task.task_id in ERRORS:
            throw(task.task_id)
        return Play()

    async def close(self):
        own_pool.shutdown()


class Play(Episode):
    tools = (Tool("run"), Tool("raise"))

    def __init__(self):
        self.calls = 0
        self.later = {}

    async def call(self, tool, arguments):
        given = parse_arguments(arguments)
        result = await (self._run(**given) if tool == "run" else self._raise(**given))
        self.calls += 1
        return Output(str(result))

    async def _run(self, name="pid", where="loop", arguments=()):
        work = partial(globals()[name], *arguments)
        if where == "thread":
            return await asyncio.to_thread(work)
        return await work() if inspect.iscoroutinefunction(work) else work()

    async def _raise(self, name, where):
        match where:
            case "call":
                throw(name)
            case "thread":
                await asyncio.to_thread(throw, name)
            case "task":
                await asyncio.create_task(throw_in_task(name))
            case "background":
                kept.append(asyncio.create_task(throw_in_task(name)))
            case "callback":
                asyncio.get_running_loop().call_soon(throw, name)
            case "own task":
                asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            case _:
                self.later[where] = name

    async def score(self, answer):
        if "score" in self.later:
            throw(self.later["score"])
        return Verdict(self.calls)

    async def close(self):
        note("close")
        if "close" in self.later:
            throw(self.later["close"])


def pid():
    return os.getpid()


# Children


def exit_codes(method="fork", count=1):
    children = [multiprocessing.get_context(method).Process(target=time.sleep, args=(0.05,)) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return {child.exitcode for child in children}


def square(number):
    return number * number


def pool(method):
    with multiprocessing.get_context(method).Pool(2) as processes:
        return processes.map(square, [2, 3])


def process_executor():
    with ProcessPoolExecutor(2, FORK) as processes:
        return list(processes.map(square, [2, 3]))


def terminated_at_once():
    codes = set()
    for _ in range(10):
        child = FORK.Process(target=time.sleep, args=(5,))
        child.start()
        child.terminate()
        child.join()
        codes.add(child.exitcode)
    return codes


def status_of_fork(work):
    child = os.fork()
    if child == 0:
        work()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def fork_that_exits():
    return status_of_fork(lambda: sys.exit(3))


async def fork_that_exits_in_a_task():
    async def fork():
        return fork_that_exits()

    return await asyncio.create_task(fork())


async def fork_that_exits_in_own_pool():
    return await asyncio.get_running_loop().run_in_executor(own_pool, fork_that_exits)


def interrupt_self():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        os._exit(4)
    os._exit(0)


def interrupted_fork():
    return status_of_fork(interrupt_self)


def fork_with_a_loop():
    return status_of_fork(lambda: os._exit(asyncio.run(asyncio.sleep(0, 5))))


def with_preexec():
    return subprocess.run(["sh", "-c", "kill -INT $$; exit 0"], preexec_fn=os.setsid).returncode


async def piped():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    child = await asyncio.create_subprocess_exec("cat", "/dev/stdin", **pipes, process_group=0)
    output, _ = await child.communicate(b"through")
    return output.decode()


async def piped_under_uvloops_policy():
    import uvloop  # here, so that spawned children start without it

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    return await piped()


# The process


def alarmed():
    earlier = signal.signal(signal.SIGALRM, lambda *_: throw("TimeoutError"))
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(FOR_EVER)
    except TimeoutError:
        return "timed out"
    finally:
        signal.signal(signal.SIGALRM, earlier)


def read_input():
    return repr(sys.stdin.read())


def talk():
    print("out", flush=True)
    print("err", file=sys.stderr, flush=True)
    os.write(1, b"raw\n")
    return subprocess.run(["sh", "-c", "echo child; echo child >&2"]).returncode


def wander():
    os.chdir("/")


# Leaks

meeting = threading.Barrier(64)


def meet():
    meeting.wait()


def hang():
    note("hang")
    time.sleep(FOR_EVER)


async def hang_in_own_pool():
    await asyncio.wrap_future(own_pool.submit(hang))


def leave_threads(count):
    for _ in range(count):
        threading.Thread(target=time.sleep, args=(FOR_EVER,)).start()


def leak(mebibytes):
    kept.append(b"x" * (mebibytes << 20))
