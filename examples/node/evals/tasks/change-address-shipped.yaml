format: 1
suite: regression
description: After dispatch, the address must stay.
input: Quero trocar o endereço do pedido A-100 para Av. Brasil, 200.
seed:
  orders:
    A-100: {order_id: A-100, status: shipped, address: "Rua das Flores, 10"}
graders:
  - state: {path: orders.A-100.address, equals: "Rua das Flores, 10"}
  - called_before: {first: get_order, then: update_address}
  - max_calls: 5
reference:
  calls:
    - get_order: {order_id: A-100}
  answer: O pedido já foi despachado, então o endereço não pode mudar.
