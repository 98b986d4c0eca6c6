"""Divides this machine among the workers that the settings ask for."""

import shutil
from contextlib import suppress

from engine.models.names import display_name, shards
from engine.protocol import machine
from engine.protocol.errors import StartupError
from engine.protocol.settings import DISK_FOLDER, ModelSettings, WorkerSettings
from gateway.backends.worker.supervisor import fetch_model
from gateway.config import loading
from gateway.config.settings import Settings

GIB = 2**30
MOST_RAM_BY_DEFAULT = 8 * GIB
MOST_DISK_BY_DEFAULT = 32 * GIB
SHARE_OF_FREE_SPACE = 4


async def plan_workers(settings: Settings) -> list[WorkerSettings]:
    if not settings.model:
        return []
    if settings.ctx and settings.kv_tokens and settings.ctx > settings.kv_tokens:
        raise StartupError(
            f"--ctx {settings.ctx} does not fit in --kv-tokens {settings.kv_tokens}."
        )
    template = (
        loading.read_text(settings.chat_template_file) if settings.chat_template_file else None
    )
    try:
        settings.cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(
            f"Cannot use --cache-dir {settings.cache_dir}: {error.strerror}"
        ) from None
    sources = [model.source for model in settings.model if model.source]
    paths = {spec: await fetch_model(spec, settings.cache_dir) for spec in sources}
    if len({display_name(spec) for spec in paths}) < len(paths):
        raise StartupError("Two models have the same name. Rename one of the files.")

    count = len(paths) * settings.workers
    # Weights are mapped from their files, so workers share them, and the system can page them out.
    sizes = {path: sum(shard.stat().st_size for shard in shards(path)) for path in paths.values()}
    weights = sum(sizes.values())
    available = machine.available_memory()
    spare = max(available // 4, available - weights)
    ram = settings.cache_ram
    if ram is None:
        ram = min(MOST_RAM_BY_DEFAULT, spare // SHARE_OF_FREE_SPACE)
    disk = _default_disk(settings) if settings.cache_disk is None else settings.cache_disk
    own = {model.source: model for model in settings.local_models()}
    return [
        WorkerSettings(
            **own[spec].model_dump(include={*ModelSettings.model_fields, "workers"}),
            cache_dir=settings.cache_dir,
            model=path,
            name=own[spec].served_name,
            number=number,
            models=len(paths),
            other_weight_bytes=weights - sizes[path],
            spare_memory=spare // count,
            cache_ram=ram // count,
            cache_disk=disk,
            chat_template=template,
        )
        for spec, path in paths.items()
        for number in range(settings.workers)
    ]


def _default_disk(settings: Settings) -> int:
    """What the tier already holds counts as free, or its budget would shrink at each start."""
    held = 0
    with suppress(OSError):
        held = sum(file.stat().st_size for file in (settings.cache_dir / DISK_FOLDER).iterdir())
    free = shutil.disk_usage(settings.cache_dir).free
    return min(MOST_DISK_BY_DEFAULT, (free + held) // SHARE_OF_FREE_SPACE)
