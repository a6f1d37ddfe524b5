format: 1
tables:
  orders: {key: order_id, fields: [order_id, status, address]}
tools:
  get_order:
    reads: orders
    key: order_id
    not_found: {error: order not found}
  # The real tool does not check the status, so its rule does not either: that is the agent's job.
  update_address:
    updates: orders
    key: order_id
    sets: {address: $args.address}
    returns: {ok: true, order_id: $args.order_id, address: $args.address}
