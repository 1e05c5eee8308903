"""Which preset speaker each of OpenAI's voice names stands for."""

ALIASES = {
    "alloy": ("vivian", "chelsie"),
    "ash": ("ryan", "ethan"),
    "ballad": ("aiden", "ethan"),
    "cedar": ("ryan", "ethan"),
    "coral": ("serena", "chelsie"),
    "echo": ("aiden", "ethan"),
    "fable": ("ryan", "ethan"),
    "marin": ("serena", "chelsie"),
    "nova": ("vivian", "chelsie"),
    "onyx": ("uncle_fu", "ethan"),
    "sage": ("sohee", "chelsie"),
    "shimmer": ("ono_anna", "chelsie"),
    "verse": ("aiden", "ethan"),
}
"""The first that a checkpoint has, else its default. None is a speaker who brings a dialect along."""
