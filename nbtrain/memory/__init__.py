"""What a job needs, what the machine has, and the plan that joins them."""
