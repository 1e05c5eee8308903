import os
import signal

# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Most tests compare in float32 on the CPU, where an engine's defaults would pick a GPU and bfloat16.
if not os.environ.get("OMNI_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Triton reads this when it is first imported, which Transformers may do before any kernel's test.
    os.environ["TRITON_INTERPRET"] = "1"
