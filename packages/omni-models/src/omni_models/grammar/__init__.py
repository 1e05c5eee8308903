"""Constrained decoding. A processor states what a reply must keep to (`constraints`), and the thinker's
worker has another process (`client`, `process`) compile that for llguidance (`lark`) and make the masks."""
