"""Constrained decoding. The thinker's worker has another process (`client`, `process`) compile a request's
`Grammar` for llguidance (`lark`) and make its masks."""
