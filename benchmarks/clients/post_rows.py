"""Posts each line of a file, 64 at a time. Usage: SCRIPT URL BODIES.jsonl KEY"""

import asyncio
import sys

import aiohttp
import uvloop

URL, SOURCE, KEY = sys.argv[1:]
IN_FLIGHT = 64


async def main() -> None:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    with open(SOURCE, "rb") as bodies:
        async with aiohttp.ClientSession(headers=headers) as session:

            async def post() -> None:
                for body in bodies:
                    async with session.post(URL, data=body) as response:
                        reply = await response.read()
                    if response.status != 200:
                        raise SystemExit(f"{URL} gave {response.status}: {reply[:500]!r}")

            await asyncio.gather(*(post() for _ in range(IN_FLIGHT)))


uvloop.run(main())
