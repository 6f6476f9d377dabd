"""What the layers and losses compute, one module a family."""
