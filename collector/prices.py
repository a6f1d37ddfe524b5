"""What a model call cost: by the user's prices, else as reported, else by genai-prices' list."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from afterrun.collector.steps import ModelCall, Usage
from afterrun.project.settings import Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

Prices = Mapping[str, Price]

_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "requests_kcount")


def cost_of(call: ModelCall, at: datetime | None, prices: Prices) -> float | None:
    used = call.usage
    if not call.model or not used or used.input is None or used.output is None:
        return call.cost_usd
    names = _spellings(call.model[:200])
    own = {name.lower(): price for name, price in prices.items()}
    if own and (price := next((own[name] for name in names if name in own), None)):
        return _cost(used, price.input, price.output, price.cache_read, price.cache_write)
    if call.cost_usd is not None or not (model := _listed(names, (call.provider or "")[:200])):
        return call.cost_usd
    # The list's own calculation takes as long as all the rest of reading a trace.
    rates = vars(model.get_prices(at or datetime.now(UTC)))
    *of_tokens, of_1000_calls = [_rate(rates.get(name), used.input) for name in _RATES]
    return _cost(used, *of_tokens) + (of_1000_calls or 0) / 1000


def _cost(used: Usage, *rates: float | None) -> float:
    """Cached tokens cost as much as other input unless they have a rate."""
    of_input, of_output, of_read, of_write = rates
    read = 0 if of_read is None else used.cache_read or 0
    write = 0 if of_write is None else used.cache_write or 0
    return (
        ((used.input or 0) - read - write) * (of_input or 0)
        + (used.output or 0) * (of_output or 0)
        + read * (of_read or 0)
        + write * (of_write or 0)
    ) / 1e6


def _rate(listed: Any, input_tokens: int) -> float | None:
    """Past the start of a tier, all of a call's tokens have that tier's rate."""
    if hasattr(listed, "tiers"):
        reached = [tier.price for tier in listed.tiers if input_tokens > tier.start]
        listed = reached[-1] if reached else listed.base
    return None if listed is None else float(listed)


@lru_cache(maxsize=1024)
def _spellings(model: str) -> tuple[str, ...]:
    """From the name as sent to the name without its route, region, vendor and date."""
    routed = model.lower().rpartition("/")[2]
    plain = re.sub(r"^([a-z-]+\.){1,2}(?=[a-z])", "", routed)
    undated = re.sub(r"[-@]\d{4}-?\d{2}-?\d{2}.*|-v\d+:\d+$", "", plain)
    return tuple(dict.fromkeys([model.lower(), routed, plain, undated]))


@lru_cache(maxsize=1024)
def _listed(names: tuple[str, ...], provider: str) -> "ModelInfo | None":
    import genai_prices  # half a second, which commands that price nothing should not pay

    for name in names:
        # The provider names the client's API, which may front any model.
        for provider_id in dict.fromkeys([provider or None, None]):
            with suppress(LookupError, ValueError):
                tokens = genai_prices.Usage(input_tokens=1, output_tokens=1)
                return genai_prices.calc_price(tokens, name, provider_id=provider_id).model
    return None
