"""Commands that examine an adapter on the caller's own machine."""
