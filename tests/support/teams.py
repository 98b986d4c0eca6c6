"""Keys for three teams and an admin, and conversations that know what they should cost."""

from itertools import takewhile

from tests.support.servers import LOGPROBS, chat, post, system, text, user

TEAMS = ("red", "green", "blue")
TOLERANCE = 0.005
# Flash attention sums in half precision, which alone moves a log-probability by 0.01.
EXACT = ("-fa", "off", "-ctv", "f32")


def keys(*teams):
    """Each key is its team's name, and `admin` has no team."""
    listed = [{"name": team, "key": team, "team": team} for team in teams]
    return [*listed, {"name": "admin", "key": "admin", "admin": True}]


def keys_toml(*teams):
    tables = (f'[[keys]]\nname = "{team}"\nkey = "{team}"\nteam = "{team}"\n' for team in teams)
    return "".join(tables) + '[[keys]]\nname = "admin"\nkey = "admin"\nadmin = true\n'


def cold(upstream, messages, **fields):
    """The log-probabilities that a server gives when it reuses nothing."""
    body = {"messages": messages, "cache_prompt": False} | LOGPROBS | fields
    reply = post(upstream, "/v1/chat/completions", body).json()
    return [top["logprob"] for top in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]


def rendered(messages):
    """One character for each of a tiny model's tokens."""
    turns = "".join(f"<{message['role']}\n{message['content']}>\n" for message in messages)
    return f"^{turns}<assistant\n"


def longest_shared(prompt, earlier):
    matches = (takewhile(bool, map(str.__eq__, prompt, other)) for other in earlier)
    return max(map(sum, matches), default=0)


class Chat:
    def __init__(self, name, preamble="", key=None, **fields):
        self.history = [system(preamble)] if preamble else []
        self._name, self._key, self._fields = name, key, fields
        self.ideal = 0
        """For the latest turn, if it is not the first."""

    def take_turn(self, server, length=100, **fields):
        said = user(text(f"{self._name} {len(self.history)}", length))
        reply = chat(server, [*self.history, said], self._key, **self._fields | fields)
        self.history += [said, reply.message]
        self.ideal = len(rendered([said])) + 2
        return reply
