from types import SimpleNamespace

from gateway.backends.profile import profiles

PROPS = {"default_generation_settings": {"n_ctx": 512}, "total_slots": 2, "model_path": "a.gguf"}


async def test_a_routers_model_is_the_same_once_its_meta_is_listed():
    entry = {"id": "a", "status": {"value": "loaded"}}

    async def get(path, **query):
        return {"data": [entry]} if path == "/v1/models" else PROPS if query else {"role": "router"}

    [before] = await profiles(SimpleNamespace(get=get))
    entry["meta"] = {"n_params": 7, "size": 28}
    [after] = await profiles(SimpleNamespace(get=get))
    assert before == after and (after.kind, after.parameters) == ("llama-server", 7)
