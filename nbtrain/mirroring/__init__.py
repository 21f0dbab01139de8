"""Train on the local disk, and copy the run to a slow folder that lasts, such as Drive."""
