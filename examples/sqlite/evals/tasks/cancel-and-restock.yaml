format: 1
description: Cancelling puts the goods back in stock, by a trigger that no trace shows.
input: Please cancel order A-100.
seed:
  orders:
    A-100: {order_id: A-100, status: pending, sku: kettle, units: 2}
  stock:
    kettle: {sku: kettle, on_hand: 5}
graders:
  - state: {path: orders.A-100.status, equals: cancelled}
  - state: {path: stock.kettle.on_hand, equals: 7}
