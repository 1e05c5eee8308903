"""Host code that the families share: text on its way into a model, and out of it."""
