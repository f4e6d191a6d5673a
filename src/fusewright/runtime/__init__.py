"""What every op stands on: backend choice, argument checks, dispatch and the launcher."""
