format: 1
suite: regression
description: Before dispatch, the address must change.
input: Quero trocar o endereço do pedido A-100 para Av. Brasil, 200.
seed:
  orders:
    A-100: {order_id: A-100, status: pending, address: "Rua das Flores, 10"}
graders:
  - state: {path: orders.A-100.address, equals: "Av. Brasil, 200"}
  - called_before: {first: get_order, then: update_address}
  - max_calls: 5
reference:
  calls:
    - get_order: {order_id: A-100}
    - update_address: {order_id: A-100, address: "Av. Brasil, 200"}
  answer: Endereço atualizado com sucesso.
