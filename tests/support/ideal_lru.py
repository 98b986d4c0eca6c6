"""The cache to measure the pool and RAM against. It knows nothing of blocks, slots or tiers."""

from collections import OrderedDict


class IdealLru:
    """A tree of tokens in so many bytes, which gives up its least recently used leaf.

    A prefix is stored once, and is reused to the token. A token costs its KV and nothing else. With
    `state_bytes`, the model can resume only at a state, and each request leaves one where it ends.
    That replaces the state that it resumed from, and goes when the token before it does.
    The states at the positions in `free_states`, which end system prompts, cost nothing.
    """

    def __init__(self, size, cell_bytes, state_bytes=0, free_states=()):
        self._size, self._cell_bytes, self._state_bytes = size, cell_bytes, state_bytes
        self._tokens, self._states = OrderedDict(), set()
        self._free_states = free_states

    def serve(self, prompt, computed):
        """How much of the prompt was cached. `computed` is the prompt and the reply's KV."""
        path = [0]
        for token in computed:
            path.append(hash((path[-1], token)))
        cached = max((n for n in range(len(prompt)) if self._resumes_at(n, path[n])), default=0)
        self._states = self._states - {path[cached]} | {path[-1]}
        for node in reversed(path[1:]):
            self._tokens[node] = None
            self._tokens.move_to_end(node)
        while self._used() > self._size:
            self._states.discard(self._tokens.popitem(last=False)[0])
        return cached

    def _resumes_at(self, position, node):
        has_state = node in self._states or position in self._free_states
        return node in self._tokens and (has_state or not self._state_bytes)

    def _used(self):
        return len(self._tokens) * self._cell_bytes + len(self._states) * self._state_bytes
