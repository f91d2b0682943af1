"""Tells from the name in a reply whether another model answered. Gateways rename models freely."""

import re

from forge.core.errors import CallError, ErrorCode
from forge.core.servers import Target

_ROUTER = re.compile(r"auto$|^openrouter/|@preset/")
_DECORATION = re.compile(
    r"([-@]latest|-0|-v\d:\d|\.gguf|:(latest|free|nitro|floor|online|exacto|extended|\d+))+$"
)
_DATE = re.compile(r"[-@](\d{3,}[-\d]*|\d\d-\d\d(?:\d\d)?)$")
_VERSION = re.compile(r"-[\d.]+(?=-|$)")
_QUANTISATION = re.compile(r"([-.:@](ud|i?q\d\w*|(b?f|fp|mxfp|int)\d+|\dbit|awq|gptq|gguf|mlx))+")
_SIZES = ("-mini", "-nano", "-lite")
_LONGEST = 256


def check_model(answered: str, target: Target) -> None:
    if _is_another(answered, target):
        message = f"asked for '{target.model}', but '{answered}' answered"
        if listed := target.server.models:
            message += f"; the server has: {', '.join(model.id for model in listed[:10])}"
        raise CallError(ErrorCode.MODEL_NOT_FOUND, message)


def _is_another(answered: str, target: Target) -> bool:
    # Azure is asked for a deployment, and DeepSeek points its old names at new models.
    if target.server.kind == "azure" or target.endpoint.host == "api.deepseek.com":
        return False
    listed, info = target.server.find(answered), target.info
    if _ROUTER.search(target.model) or (listed and listed == info):
        return False
    if listed and info and listed.weights and info.weights:
        # vLLM answers with the first of the names that it serves one model under.
        return listed.weights != info.weights or target.server.kind != "vllm"
    (wanted, wanted_date), (got, got_date) = _stem_and_date(target.model), _stem_and_date(answered)
    if wanted == got:
        return wanted_date not in got_date and got_date not in wanted_date
    if target.model.endswith("-latest") and _VERSION.sub("", got) == wanted:
        return False
    return listed is not None or _extends(got, wanted) or wanted in (got + size for size in _SIZES)


def _stem_and_date(name: str) -> tuple[str, str]:
    name = _DECORATION.sub("", name[-_LONGEST:].casefold().rpartition("/")[2])
    date = _DATE.search(name)
    return (name[: date.start()], date[1].replace("-", "")) if date else (name, "")


def _extends(name: str, stem: str) -> bool:
    """As `gpt-4o` and `gpt-4-turbo` extend `gpt-4`. A longer word, `fastchat` for `fast`, does not."""
    if _QUANTISATION.fullmatch(name, len(stem)):
        return False
    return name.startswith(stem) and not name[len(stem) - 1 : len(stem) + 1].isalpha()
