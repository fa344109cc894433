"""Many independent requests on one model: together on the engine, or one at a time through `generate()`."""
