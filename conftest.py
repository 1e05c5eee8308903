import os

import torch

# Triton reads this when it is first imported, which Transformers may do before any kernel's test.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
