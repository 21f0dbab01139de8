"""What a job teaches: a subject, or an edit from pairs.

As with a family, an objective has a spec here, which needs no torch. Its batches are made in `worker/objectives`, and
its results are scored in `kernel/judges`.
"""
