"""Each `name.py` holds plain PyTorch functions, and any `name_triton.py` the kernels tested against them."""
