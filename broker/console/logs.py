"""Logs on standard error, as text or JSON lines. `extra={"episode": ..., "job": ...}` names what one is about."""

import json
import logging
import os
from datetime import UTC, datetime

from broker.console.options import LogOptions
from broker.console.outlet import STDERR, Outlet
from broker.console.text import printable

opening_log = logging.getLogger("broker.opening")
"""The progress of a source that is slow to open, and the tasks that it leaves out. It shows at every level, because
`check` and `export` run a broker that is otherwise silent."""

COPY_VARIABLE = "BROKER_LOG_COPY"
"""Names a file to which a process also appends its log. `check` sets it for its broker and worker."""

_SUBJECTS = ("bundle", "job", "episode", "worker")


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level = record.levelname.lower()
        message = record.getMessage()
        subjects = {name: getattr(record, name) for name in _SUBJECTS if hasattr(record, name)}
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            entry = {"time": time, "level": level, "message": message, **subjects}
            if trace:
                entry["traceback"] = trace
            return json.dumps(entry)
        line = " ".join([time, level, message, *(f"{name}={value}" for name, value in subjects.items())])
        return "\n  ".join(map(printable, [line, *trace.splitlines()]))


class _Handler(logging.Handler):
    """Drops what standard error does not take, and says how much once it takes lines again."""

    def __init__(self) -> None:
        super().__init__()
        self._outlet = Outlet(STDERR)
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record)
        except Exception:
            self.handleError(record)
            return
        if self._dropped and self._outlet.write(self._note_of_drops()):
            self._dropped = 0
        if not self._outlet.write(line):
            self._dropped += 1

    def _note_of_drops(self) -> str:
        message = f"{self._dropped} log entries were dropped, since standard error did not take them"
        return self.format(logging.makeLogRecord({"levelname": "WARNING", "msg": message}))


def start_logging(options: LogOptions) -> None:
    handlers: list[logging.Handler] = [_Handler()]
    if copy := os.environ.get(COPY_VARIABLE):
        handlers.append(logging.FileHandler(copy, encoding="utf-8"))
    for handler in handlers:
        handler.setFormatter(_Formatter(options.log_json))
    logging.basicConfig(level=logging.WARNING, handlers=handlers, force=True)
    for ours in ("broker", "gym_facade"):
        logging.getLogger(ours).setLevel(options.log_level.upper())
    opening_log.setLevel(logging.INFO)
