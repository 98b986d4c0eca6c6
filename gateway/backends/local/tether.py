"""Runs a command until standard input closes, as it does however the gateway ends.

It is run as a script and imports nothing of ours, so that it starts in milliseconds.
"""

import os
import signal
import subprocess
import sys
import threading
import time

GRACE_SECONDS = 10


def end_with_input() -> None:
    os.read(sys.stdin.fileno(), 1)
    for _ in range(GRACE_SECONDS):  # older llama-servers can miss the first
        os.killpg(0, signal.SIGTERM)
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    try:
        command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"error: cannot run {sys.argv[1]}: {error.strerror}")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # only now, or the command would inherit that
    threading.Thread(target=end_with_input, daemon=True).start()
    status = command.wait()
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
