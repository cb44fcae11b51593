"""The spread-spectrum watermark in the voxels of a synthetic scan."""
