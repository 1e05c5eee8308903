"""The audio and vision towers, and how pieces of many requests are packed for them."""
