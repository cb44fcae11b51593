"""Image and segmentation metrics on arrays, and their statistics."""
