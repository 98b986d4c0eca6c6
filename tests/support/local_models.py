"""`[[model]]` tables, and checks on a gateway that swaps them."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

from tests.support.teams import Chat


def table(name, **keys):
    lines = (f"{key} = {json.dumps(value, default=str)}\n" for key, value in keys.items())
    return f'[[model]]\nname = "{name}"\n' + "".join(lines)


def states(server, key=""):
    listed = json.loads(server.get("/v1/models", key))["data"]
    return {model["id"]: model["status"]["state"] for model in listed}


@contextmanager
def one_process_at_a_time(server):
    """Each loaded model has one child of the gateway: a worker, or the holder of a command."""
    is_over, counts = threading.Event(), set()

    def count():
        while not is_over.wait(0.02):
            counts.add(sum(map(_holds_a_model, server.children)))

    with ThreadPoolExecutor(1) as thread:
        counting = thread.submit(count)
        try:
            yield
        finally:
            is_over.set()
        counting.result()
    assert max(counts) == 1


def _holds_a_model(child):
    with suppress(psutil.Error):
        return bool({"engine", "--slot-save-path"} & {*child.cmdline()})
    return False


def take_turns_across_swaps(server, names, teams):
    """Two conversations with each model, all at once. Returns them after their second turn."""
    chats = [Chat(f"{n} {team}", key=team, model=n) for n in names for team in teams]
    with one_process_at_a_time(server), ThreadPoolExecutor(len(chats)) as threads:
        list(threads.map(lambda one: one.take_turn(server, 1200), chats))
        replies = list(threads.map(lambda one: one.take_turn(server, 10), chats))
    assert [reply.body["model"] for reply in replies] == [n for n in names for _ in teams]
    assert all(reply.cached >= 0.95 * reply.prompt for reply in replies)
    assert server.metric("warmslot_model_loads_total", "admin") >= 2 * len(names) - 1
    return chats
