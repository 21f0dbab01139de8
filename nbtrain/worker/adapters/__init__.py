"""What is trained over a frozen model, behind the `Adapter` protocol. A new kind is one module and a `catalog` line."""
