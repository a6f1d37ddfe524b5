agent: support.agent:answer
live:
  - called_before: {first: get_order, then: update_address}
  - max_calls: 5
  - shipped_orders_keep_their_address    # from evals/graders.py
