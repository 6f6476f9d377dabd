"""Op, Node, Tensor and apply: the recording mechanism, which knows no particular op."""
