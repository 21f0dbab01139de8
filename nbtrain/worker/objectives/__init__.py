"""What a job teaches, behind the `Objective` protocol. A new objective is one module and one line in `catalog`."""
