"""What the core and all engines know about tensors: what an operation writes, and whether values have changed."""
