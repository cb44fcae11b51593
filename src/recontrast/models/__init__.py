"""The model file: its card, loading, and tiled prediction."""
