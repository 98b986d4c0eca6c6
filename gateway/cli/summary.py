"""What the gateway prints once it is ready: what it serves, and what fits."""

from engine.protocol.machine import size_in_words
from gateway.app import Gateway
from gateway.backends.local.workers import WorkerSupervisor


def summary(gateway: Gateway, port: int) -> str:
    lines = [*filter(None, [gateway.settings.notice])]
    for endpoint in gateway.fleet.endpoints:
        if endpoint.problem:
            lines.append(f"{endpoint.name}: down ({endpoint.problem}); it joins when it answers")
        for backend in endpoint.backends:
            lines.append(f"{backend.name}: {backend.profile.model}, {backend.driver.summary()}")
            if advice := backend.driver.advice():
                lines.append(f"  {advice}")
    for model in gateway.fleet.models.values():
        if model.state != "ready":
            failure = f"failed to load. {model.problem}" if model.state == "failed" else None
            lines.append(f"{model.name}: {failure or 'loaded when it is asked for'}")
    supervisors = (one for one in gateway.fleet.supervisors.values() if one.state == "up")
    if workers := [one.settings for one in supervisors if isinstance(one, WorkerSupervisor)]:
        ram = size_in_words(sum(worker.cache_ram for worker in workers))
        disk = size_in_words(workers[0].cache_disk)
        lines.append(f"Cache: {ram} in RAM, {disk} on disk in {workers[0].cache_dir}")
    host = gateway.settings.host
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    lines.append(f"Prefix map: {'in Redis' if gateway.redis else 'in this process'}")
    lines.append(f"Ready at {url} (OpenAI clients: {url}/v1, dashboard: {url}/dashboard)")
    return "\n".join(lines)
