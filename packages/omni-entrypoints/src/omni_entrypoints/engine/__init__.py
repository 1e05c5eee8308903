"""The engine interface that all frontends share."""
