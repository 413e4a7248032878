"""What every op stands on: backends, dispatch, argument checks and torch's private names."""
