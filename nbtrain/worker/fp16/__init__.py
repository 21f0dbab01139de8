"""Keep a large transformer right in fp16. In the mixed mode it runs in fp32, but for its products and attention."""
