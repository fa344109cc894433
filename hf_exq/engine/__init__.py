"""The fused decoder layer, the graph of a decode step, and the loop that replays it."""
