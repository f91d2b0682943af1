"""Embeds rows.jsonl on the openai SDK, 128 texts to a request and eight requests at once."""

import asyncio
import json
import sys
from itertools import batched
from pathlib import Path

import uvloop
from openai import AsyncOpenAI, DefaultAioHttpClient


async def main(url: str, model: str) -> None:
    async with AsyncOpenAI(base_url=url, api_key="none", http_client=DefaultAioHttpClient()) as client:
        with Path("rows.jsonl").open() as lines, Path("out.jsonl").open("w") as out:
            batches = batched(map(json.loads, lines), 128, strict=False)

            async def work() -> None:
                for rows in batches:
                    reply = await client.embeddings.create(model=model, input=[row["text"] for row in rows])
                    for row, item in zip(rows, reply.data, strict=True):
                        out.write(json.dumps(row | {"vector": item.embedding}) + "\n")

            await asyncio.gather(*(work() for _ in range(8)))


uvloop.run(main(*sys.argv[1:]))
