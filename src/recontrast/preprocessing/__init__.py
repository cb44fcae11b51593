"""The pipeline from input scans to the network input, shared by training, inference and evaluation."""
