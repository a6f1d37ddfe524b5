"""What a model call cost, from the price list that ships with genai-prices."""

from contextlib import suppress
from datetime import datetime

from afterrun.collector.steps import ModelCall


def cost_of(call: ModelCall, at: datetime | None) -> float | None:
    if call.cost_usd is not None:
        return call.cost_usd
    used = call.usage
    if not call.model or not used or used.input is None or used.output is None:
        return None
    import genai_prices  # half a second, which commands that price nothing should not pay

    tokens = genai_prices.Usage(
        input_tokens=used.input,
        output_tokens=used.output,
        cache_read_tokens=used.cache_read,
        cache_write_tokens=used.cache_write,
    )
    # The provider names the client's API, which may front any model.
    for provider in dict.fromkeys([call.provider, None]):
        with suppress(LookupError, ValueError):
            price = genai_prices.calc_price(
                tokens, call.model, provider_id=provider, genai_request_timestamp=at
            )
            return float(price.total_price)
    return None
