"""Random conversations that branch, run together and are cancelled, in a pool that is too small."""

import random

from tests.support.rig import TURN_END, letters

TOLERANCE = 0.005  # honest noise is under 0.001 on these models, and one wrong block shows as 0.02
SMALL_POOL = {"ctx": 600, "kv_tokens": 800, "slots": 5}


def next_prompt(chance, histories, letters):
    """Continues, branches from, repeats or replaces an earlier conversation."""
    history = chance.choice(histories[-12:])
    keep = chance.choice([len(history), len(history), chance.randrange(len(history)), 0])
    added = chance.choice([0, 1, 7, 50, 64, 150]) if keep else 100
    prompt = [*history[:keep], *([TURN_END, *letters(chance, added)] if added else [])]
    return prompt if len(prompt) < 540 else prompt[: chance.randrange(1, 400)]


def play(start, kind, settings, seed, requests=70, letters=letters, asked=({},)):
    """The engine is restarted twice. The requests take turns at the extra fields in `asked`."""
    chance, rig = random.Random(seed), start(kind, **SMALL_POOL, **settings)
    histories, made, running = [letters(chance, 200)], [], []
    restart_at = requests // 3
    while len(made) < requests or running:
        if len(made) < restart_at and len(running) < 7 and chance.random() < 0.4:
            prompt = next_prompt(chance, histories, letters)
            for _ in range(chance.choice([1, 1, 1, 3])):
                length, heat = chance.choice([0, 1, 5, 30, 120]), chance.choice([0, 1])
                fields = {"n_predict": length, "temperature": heat, "seed": len(made), "n_probs": 5}
                fields |= asked[len(made) % len(asked)]
                running.append(
                    rig.submit(prompt + letters(chance, chance.choice([0, 3])), **fields)
                )
                made.append(running[-1])
        if running and chance.random() < 0.02:
            rig.cancel(chance.choice(running))
        rig.core.step()
        assert rig.pool.used_cells == rig.pool.cells(rig.pool.slots) <= rig.pool.capacity
        for request in [r for r in running if r.finished or r.error or r.is_cancelled]:
            running.remove(request)
            histories.append(request.tokens)
        if not running and len(made) >= restart_at:
            restart_at += requests // 3 + 1
            rig.close()
            rig = start(kind, **SMALL_POOL, **settings)
    return rig, made
