"""What the gateway prints once it is ready: what it serves, and what fits."""

from gateway.app import Gateway
from gateway.backends.backend import Backend


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def summary(gateway: Gateway, port: int) -> str:
    lines = []
    for endpoint in gateway.fleet.endpoints:
        if endpoint.problem:
            lines.append(f"{endpoint.name}: down ({endpoint.problem}); it joins when it answers")
        for backend in endpoint.backends:
            lines += _describe(backend)
    if workers := [supervisor.settings for supervisor in gateway.fleet.supervisors.values()]:
        ram, disk = sum(worker.cache_ram for worker in workers), workers[0].cache_disk
        lines.append(f"Cache: {size(ram)} in RAM, {size(disk)} on disk in {workers[0].cache_dir}")
    host = gateway.settings.host
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    lines.append(f"Prefix map: {'in Redis' if gateway.redis else 'in this process'}")
    lines.append(f"Ready at {url} (OpenAI clients: {url}/v1, dashboard: {url}/dashboard)")
    return "\n".join(lines)


def _describe(backend: Backend) -> list[str]:
    profile, ours = backend.profile, backend.profile.engine
    heading = f"{backend.name}: {profile.model}"
    if not ours:
        advice = backend.driver.advice()
        return [f"{heading}, {backend.driver.summary()}", *([f"  {advice}"] if advice else [])]
    if "kv_tokens" not in ours:
        return [
            f"{heading} on {ours['device']}, embedding texts of up to {profile.context:,} tokens"
        ]
    lines = [
        f"{heading} on {ours['device']}",
        f"  Any one conversation may use {profile.context:,} tokens. Up to {profile.slots} run at "
        f"once in a shared pool of {ours['kv_tokens']:,} tokens ({size(ours['kv_bytes'])}),",
        f"  which fits {ours['kv_tokens'] // profile.context} at full length. "
        "A shared prefix counts once.",
    ]
    if profile.context > ours["trained_context"]:
        lines.append(
            f"  Warning: the model was trained on {ours['trained_context']:,} tokens, and may talk "
            "nonsense past them."
        )
    return lines
