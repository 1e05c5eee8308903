"""Media on their way in: where they may come from, how they are decoded, and what is kept."""
