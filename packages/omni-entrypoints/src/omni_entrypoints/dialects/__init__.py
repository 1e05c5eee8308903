"""Keywords, flags and deployment files, in the spellings of vLLM-Omni. The core sees none of them."""
