"""DAgger, safety states and the training loop."""
