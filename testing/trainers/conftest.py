"""Servers on the workspace's Python, for TRL in an environment of its own. Run by `nox -s trl`."""

import os

from testing.harness import serving

serving.OMNI[0] = os.environ["OMNI_PYTHON"]
os.environ |= {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # Or vLLM looks for the route to a public address.
    "no_proxy": "127.0.0.1",
}
