"""The log's way to standard output and standard error, which nobody may be reading."""

import logging
import os
import select
import stat
import threading
from collections import deque

BACKLOG_BYTES = 8 * 2**20
PATIENCE_SECONDS = 5.0  # at shutdown, for a reader that takes nothing


class Output(logging.Handler):
    """A file is written at once. A pipe, a socket or a terminal is written by a thread."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.dropped = 0
        self._descriptor = descriptor
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self._lines = deque[bytes]()
        self._size = 0
        self._changed = threading.Condition()
        if not self._is_file:
            threading.Thread(target=self._keep_writing, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        self.say(self.format(record))

    def say(self, text: str) -> None:
        line = f"{text}\n".encode(errors="backslashreplace")
        with self._changed:
            if self._is_file:
                self.dropped += not self._write(line)
            elif self._size + len(line) > BACKLOG_BYTES:
                self.dropped += 1
            else:
                self._lines.append(line)
                self._size += len(line)
                self._changed.notify_all()

    def flush(self) -> None:
        """`logging` calls this as the process exits."""
        with self._changed:
            while self._lines and self._changed.wait(PATIENCE_SECONDS):
                pass

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
            is_written = self._write(self._lines[0])
            with self._changed:
                self.dropped += not is_written
                self._size -= len(self._lines.popleft())
                self._changed.notify_all()

    def _write(self, line: bytes) -> bool:
        while line:
            try:
                line = line[os.write(self._descriptor, line) :]
            except BlockingIOError:  # whoever shares the descriptor has made it so
                select.select([], [self._descriptor], [])
            except OSError:
                return False
        return True
