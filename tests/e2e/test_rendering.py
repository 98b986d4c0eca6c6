"""A chat's template is rendered once a turn, and never on the decode thread."""

import pytest

from bench.servers import patched
from tests.support import tiny_models
from tests.support.servers import chat, eventually, gateway, records, system, text, user

NOTE_EACH_RENDERING = """
import threading
from engine.models.templates.template import ChatTemplate
render = ChatTemplate.render

def noting(self, variables):
    with open({log!r}, "a") as log:
        print(threading.current_thread().name, file=log)
    return render(self, variables)

ChatTemplate.render = noting
"""
THINKING = tiny_models.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")


@pytest.mark.parametrize("overflow", ["error", "trim"])
@pytest.mark.parametrize(
    ("template", "look_aheads"), [(tiny_models.TEMPLATE, 0), (THINKING, 1)], ids=["plain", "thinks"]
)
def test_renderings_in_five_turns(models, tmp_path, template, look_aheads, overflow):
    """A template that rewrites the history also renders the next turn's, to compute it ahead."""
    (file := tmp_path / "template.jinja").write_text(template)
    log, history = tmp_path / "renderings", [system(text(0, 900))]
    flags = ("--chat-template-file", file, "--overflow", overflow, "--ctx", 2048)
    with (
        patched(NOTE_EACH_RENDERING.format(log=str(log))),
        gateway("--model", models["full"], *flags) as server,
    ):
        log.write_text("")
        for turn in range(5):
            history.append(user(text(turn, 50)))
            history.append(chat(server, history).message)
        eventually(lambda: len(records(server)) == 5)
        eventually(lambda: server.metric("warmslot_tier_bytes", tier="disk"))  # so it is idle

    threads = log.read_text().split()
    assert len(threads) == 5 * (1 + look_aheads)
    assert not any(thread.startswith("decode") for thread in threads)
