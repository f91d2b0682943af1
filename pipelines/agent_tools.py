"""The tool that agent.yaml gives to its pricer."""

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta

import forge

Count = Annotated[int, Meta(ge=0)]


def price(tyres: Count = 0, chains: Count = 0, bells: Count = 0) -> float:
    """The total price in dollars of a whole order."""
    return 32 * tyres + 19.5 * chains + 9 * bells


@forge.hookimpl
def forge_tools() -> dict[str, Callable[..., object]]:
    return {"price": price}
