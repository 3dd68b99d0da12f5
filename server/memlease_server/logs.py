"""The daemon's log. Each entry goes to standard error, as text or as a line of JSON."""

import datetime
import json
import logging


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        entry = {
            "time": when.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def start(kind: str) -> None:
    """Set up logging in the format `kind`, which is "text" or "json"."""
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_Json() if kind == "json" else text)
    logging.basicConfig(handlers=[handler], level=logging.INFO)
    logging.captureWarnings(True)
