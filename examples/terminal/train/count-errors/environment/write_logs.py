"""Three days of logs. Some lines of other levels have the word ERROR in their message."""

import gzip
from pathlib import Path

COMPONENTS = ("api", "billing", "cache", "db")

Path("logs").mkdir()
for day in (1, 2, 3):
    lines = []
    for minute in range(600):
        component = COMPONENTS[(minute * minute // 7 + day) % 4]
        level = "ERROR" if minute % (5 + day) == 0 else "INFO"
        message = "retried after an ERROR" if minute % 11 == 0 else "handled a request"
        lines.append(f"2025-03-0{day}T{minute // 60:02}:{minute % 60:02} {level} {component} {message}\n")
    text = "".join(lines).encode()
    if day < 3:
        Path(f"logs/day-{day}.log.gz").write_bytes(gzip.compress(text, mtime=0))
    else:
        Path(f"logs/day-{day}.log").write_bytes(text)
