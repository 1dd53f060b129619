"""Logs on standard error, as text or JSON lines. `extra={"episode": ..., "job": ...}` names what one is about."""

import json
import logging
from datetime import UTC, datetime

from broker.console.options import LogOptions
from broker.console.text import printable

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


def start_logging(options: LogOptions) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(options.log_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for ours in ("broker", "gym_facade"):
        logging.getLogger(ours).setLevel(options.log_level.upper())
