"""Runs in a child process: llama.cpp's server from the xllamacpp wheel."""

import os
import sys
import threading

import msgspec
import xllamacpp  # type: ignore[import-untyped]

from forge.runtime.launch import HOST, KEY_VARIABLE, NO_ORIGIN, PROMPT_CACHE_MIB, Launch


def serve(launch: Launch) -> None:
    params = xllamacpp.CommonParams()
    params.model.path = launch.model
    params.mmproj.path = launch.projector or ""
    params.model_alias = {launch.alias}
    params.hostnames = [HOST]
    params.port = launch.port
    params.api_keys = [os.environ[KEY_VARIABLE]]
    params.cors_origins = NO_ORIGIN
    params.cors_credentials = False
    params.ui = False
    params.n_parallel = launch.slots
    params.n_ctx = launch.total_context
    params.ctx_shift = False
    params.cache_ram_mib = PROMPT_CACHE_MIB
    if launch.batch:
        params.embedding = True
        params.n_batch = params.n_ubatch = launch.batch
    if launch.purpose == "rerank":
        params.pooling_type = xllamacpp.llama_pooling_type.LLAMA_POOLING_TYPE_RANK
    if launch.gpu_layers is not None:
        params.n_gpu_layers = launch.gpu_layers
    try:
        _server = xllamacpp.Server(params)  # It serves from its own threads while it is referred to.
    except RuntimeError:
        sys.exit(1)  # llama.cpp has logged the cause, which a traceback would push out of view.
    threading.Event().wait()


if __name__ == "__main__":
    serve(msgspec.json.decode(sys.argv[1], type=Launch))
