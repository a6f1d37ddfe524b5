def discounted(price: int, percent: int) -> int:
    """Return a price in cents, less a discount."""
    return price - percent
