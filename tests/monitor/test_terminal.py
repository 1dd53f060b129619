import io
import json
import os
import pty
import re
import signal
import subprocess

import pytest
from rich.console import Console

from broker.client import Client
from broker.console.text import printable
from broker.monitor.terminal import draw
from broker.monitor.view import PHASES, STATES
from broker.monitor.wording import duration, percent
from broker.play.phases import Phase
from broker.pool.state import SlotState
from broker.wire import broker_pb2 as pb
from tests.monitor.watching import ESCAPES, break_an_episode, config_for
from tests.stack import BIN, until


def busy_status(name):
    usage = pb.Usage(
        slots={"starting": 11, "warm": 0, "active": 4096, "scoring": 13, "closing": 14},
        queued=16384,
        oldest_wait=754,
        scored=1234567,
        mean_reward=-0.51234,
        recent_reward=-0.2345,
        masked=[pb.Masked(kind="episode_broker:environment_error", count=64977, latest_reason="word " * 400)],
        recent_seconds={"queue": 700, "deploy": 1.25, "tools": 0.123, "scoring": 0.456, "model": 99},
    )
    bundle = pb.BundleStatus(name=name, capacity=5000, usage=usage, jobs=[pb.JobStatus(name=name, usage=usage)])
    worker = pb.WorkerStatus(id=name, bundle=name, host=name, pid=4194304, slots=512, held=511, health="silent")
    return pb.StatusResponse(bundles=[bundle], workers=[worker], draining=True, journal_error="the disk is full")


@pytest.mark.parametrize("width", [80, 120])
@pytest.mark.parametrize("name", ["train", "long-" * 50, "漢字" * 50])
def test_every_figure_is_whole_however_long_the_names_are(width, name):
    console = Console(file=io.StringIO(), width=width)
    console.print(draw(busy_status(name), width))
    text = console.file.getvalue()
    rows = [" ".join(line.split()) for line in text.splitlines()]
    for figures in (
        "queued oldest wait starting warm active scoring closing",
        "16384 12.6m 11 0 4096 13 14",
        "-0.5123 -0.2345 1234567 5% 11.7m 1.2s 123ms 456ms 99.0s",
        "silent 4194304 511/512",
    ):
        assert any(row.endswith(figures) for row in rows), text
    for words in ("64977 episode_broker:environment_error (5%)", "draining", "the disk is full"):
        assert words in " ".join(rows)


def test_a_long_name_keeps_its_end():
    console = Console(file=io.StringIO(), width=80)
    console.print(draw(busy_status("grpo-qwen3-32b-instruct-2026-12-31-lr1e-6-seed2"), console.width))
    assert re.search(r"\ngr\S*…\S*ed2 +-0.5123", console.file.getvalue())


def test_every_state_and_phase_has_a_column():
    assert (tuple(SlotState), tuple(phase.name.lower() for phase in Phase)) == (STATES, PHASES)


def test_figures_are_never_rounded_into_a_falsehood():
    shares = [percent(part, 100_000) for part in (0, 1, 400, 50_000, 99_999, 100_000)]
    assert shares == ["0%", "<0.1%", "0.4%", "50%", "99%", "100%"]
    assert [duration(each) for each in (0, 0.02, 0.9999, 100, 7200)] == ["0", "20ms", "1.0s", "1.7m", "2.0h"]


class Terminal:
    def __init__(self, stack, *arguments):
        self._screen, theirs = pty.openpty()
        os.set_blocking(self._screen, False)
        environment = stack.environment | {"TERM": "xterm-256color", "COLUMNS": "200", "LINES": "60"}
        self.process = subprocess.Popen([BIN / "episode-broker", *arguments], stdout=theirs, env=environment)
        self._theirs, self.shown = theirs, b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)
        os.close(self._theirs)

    async def until_shown(self, text):
        start = len(self.shown)

        def shown():
            try:
                self.shown += os.read(self._screen, 1 << 16)
            except BlockingIOError:
                return False
            return text.encode() in self.shown[start:]

        await until(shown, f"{text!r} on the terminal")


async def test_escapes_and_markup_in_names_and_reasons_are_shown_as_text(stack):
    broker = await stack.broker(config_for(stack, f"bundle{ESCAPES}"), source=None)
    async with Client(broker.address, job=f"job{ESCAPES}") as client:
        await break_an_episode(client, f"reason{ESCAPES}")
    with Terminal(stack, "status", f"--broker={broker.address}") as terminal:
        await terminal.until_shown("0/8")
    shown = terminal.shown.decode()
    for words in (f"bundle{ESCAPES}", f"job{ESCAPES}", f"reason{ESCAPES}".replace("\r\n", " ")):
        assert printable(words) in shown
    assert "\x1b[1" in shown, "our own styles do reach this terminal"
    assert not any(escape in shown for escape in ("\x1b[2J", "\x1b]", "\x07", "\x9b"))

    code, output = await stack.run("episode-broker", "status", "--json", f"--broker={broker.address}")
    assert code == 0 and output.isascii() and "\x1b" not in output
    [bundle] = json.loads(output)["bundles"]
    [masked] = bundle["usage"]["masked"]
    assert (bundle["name"], bundle["condition"]) == (f"bundle{ESCAPES}", "failing")
    assert f"reason{ESCAPES}" in masked["latest_reason"]


async def test_a_watch_outlives_its_broker(stack):
    broker = await stack.broker("--capacity=3")
    watch = ("status", "--watch", f"--broker={broker.address}")
    lines = stack.start("episode-broker", *watch, "--json")
    with Terminal(stack, *watch) as terminal:
        await terminal.until_shown("0 of 3 slots in use")
        await until(lambda: '"capacity": 3' in lines.output)
        broker.signal(signal.SIGINT)
        await broker.ended()
        await terminal.until_shown("no broker answers")
        await until(lambda: "no broker answers" in lines.output)
        broker.start("--capacity=5")
        await terminal.until_shown("0 of 5 slots in use")
        await until(lambda: '"capacity": 5' in lines.output)
        terminal.process.send_signal(signal.SIGINT)
        await terminal.until_shown("\x1b[?25h")  # the cursor is given back
    statuses = [json.loads(line) for line in lines.output.split("\n")[:-1] if not line.startswith("no broker")]
    assert [each["bundles"][0]["capacity"] for each in (statuses[0], statuses[-1])] == [3, 5]
