"""The web console: a static page, and the JSON routes that only it calls."""
