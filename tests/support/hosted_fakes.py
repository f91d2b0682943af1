"""Lets a fake on loopback stand for a service that forge knows by its address."""

DISCOVERY = """
    import forge
    from msgspec.structs import replace

    class Known:
        def __init__(self, context):
            self.usual = context.builtin()
            self.forget = self.usual.forget

        async def discover(self, endpoint):
            return replace(await self.usual.discover(endpoint), kind={kind!r})

    @forge.hookimpl
    def forge_discovery():
        return {{"known": Known}}
"""


def known_as(kind, write):
    """The lines that a pipeline needs for it."""
    write("known.py", DISCOVERY.format(kind=kind))
    return "plugins: [known.py]\nstages: {discovery: known}\n"
