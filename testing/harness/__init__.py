"""Drivers of servers, stages, browsers and pytest itself."""
