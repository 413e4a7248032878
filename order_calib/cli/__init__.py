"""The `order-calib` command."""
