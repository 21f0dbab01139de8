"""Keep large transformers accurate on GPUs without bf16.

In the mixed mode a model runs in fp32, except for its matrix products and its attention, which run in scaled fp16.
"""
