from contextlib import asynccontextmanager

from forge.call.scope import CallScope
from forge.call.service import ModelService
from forge.pipeline.config import read_config


@asynccontextmanager
async def calls_of(path):
    config = read_config(path)
    async with ModelService(config.settings, config.stages, config.plugins) as service:
        yield CallScope(service)
