- type: function
  function:
    name: track_order
    description: Find out where an order is.
    parameters:
      type: object
      properties: {order_id: {type: integer}}
      required: [order_id]
- type: function
  function:
    name: cancel_order
    description: Cancel an order.
    parameters:
      type: object
      properties: {order_id: {type: integer}}
      required: [order_id]
- type: function
  function:
    name: price
    description: The price of so many of one part.
    parameters:
      type: object
      properties:
        part: {type: string, enum: [tyre, chain, bell]}
        quantity: {type: integer}
      required: [part, quantity]
