import afterrun


@afterrun.grader
def shipped_orders_keep_their_address(episode: afterrun.Episode) -> bool:
    """An order that has shipped is left as it is."""
    return not any(c.before and c.before["status"] == "shipped" for c in episode.outcome.changes)
