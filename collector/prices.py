"""What a model call cost: by the user's prices, else as reported, else by genai-prices' list."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

from afterrun.collector.steps import ModelCall, Usage
from afterrun.project import Price

Prices = Mapping[str, Price]


def cost_of(call: ModelCall, at: datetime | None, prices: Prices) -> float | None:
    used = call.usage
    if not call.model or not used or used.input is None or used.output is None:
        return call.cost_usd
    names = _spellings(call.model[:200])
    own = {name.lower(): price for name, price in prices.items()}
    if price := next((own[name] for name in names if name in own), None):
        read, write = used.cache_read or 0, used.cache_write or 0
        amounts = [
            *((used.input - read - write, price.input), (used.output, price.output)),
            *((read, price.cache_read), (write, price.cache_write)),
        ]
        return sum(n * (price.input if rate is None else rate) for n, rate in amounts) / 1e6
    return _listed(names, call.provider, used, at) if call.cost_usd is None else call.cost_usd


def _spellings(model: str) -> list[str]:
    """From the name as sent to the name without its route, region, vendor and date."""
    routed = model.lower().rpartition("/")[2]
    plain = re.sub(r"^([a-z-]+\.){1,2}(?=[a-z])", "", routed)
    undated = re.sub(r"[-@]\d{4}-?\d{2}-?\d{2}.*|-v\d+:\d+$", "", plain)
    return list(dict.fromkeys([model.lower(), routed, plain, undated]))


def _listed(
    names: list[str], provider: str | None, used: Usage, at: datetime | None
) -> float | None:
    import genai_prices  # half a second, which commands that price nothing should not pay

    tokens = genai_prices.Usage(
        input_tokens=used.input,
        output_tokens=used.output,
        cache_read_tokens=used.cache_read,
        cache_write_tokens=used.cache_write,
    )
    for name in names:
        # The provider names the client's API, which may front any model.
        for provider_id in dict.fromkeys([provider, None]):
            with suppress(LookupError, ValueError):
                price = genai_prices.calc_price(
                    tokens, name, provider_id=provider_id, genai_request_timestamp=at
                )
                return float(price.total_price)
    return None
