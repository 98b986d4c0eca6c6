import asyncio

from aiohttp import web

from bench import servers
from gateway.auth.keys import Keyring
from gateway.backends import fleet as fleets
from gateway.config.settings import Settings
from gateway.state.opening import State


async def test_each_address_of_a_name_is_a_backend_for_as_long_as_it_resolves(
    monkeypatch, tmp_path
):
    port, addresses, hosts = servers.free_port(), {"127.0.0.1", "127.0.0.2"}, set()

    async def list_models(request):
        hosts.add((request.host, request.transport.get_extra_info("sockname")[0]))
        return web.json_response({"data": [{"id": "model"}]})

    async def resolve(_):
        return set(addresses)

    app = web.Application()
    app.add_routes([web.get("/v1/models", list_models)])
    await (runner := web.AppRunner(app)).setup()
    for last in (1, 2, 3):
        await web.TCPSite(runner, f"127.0.0.{last}", port).start()
    monkeypatch.setattr(fleets, "resolve", resolve)
    monkeypatch.setattr(fleets, "RESOLVE_SECONDS", 0.01)
    settings = Settings(upstream=[f"pods.test:{port}"], cache_dir=tmp_path)
    fleet = fleets.Fleet(settings, State(settings, is_visiting=True), Keyring(settings, None))

    def served():
        return {backend.name.partition("@")[2] for backend in fleet.backends}

    async with fleet.running(), asyncio.timeout(10):
        assert served() == addresses
        addresses ^= {"127.0.0.1", "127.0.0.3"}
        while served() != addresses:
            fleet.changed.clear()
            await fleet.changed.wait()
    await runner.cleanup()
    assert hosts == {(f"pods.test:{port}", f"127.0.0.{last}") for last in (1, 2, 3)}
