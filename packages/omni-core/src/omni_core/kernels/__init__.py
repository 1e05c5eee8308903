"""Each `name.py` holds plain PyTorch functions, and `name_triton.py` the kernels tested against them."""
