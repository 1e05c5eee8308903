"""Expected results, and the rules for comparing with them."""
