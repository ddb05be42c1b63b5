"""What survives a restart: a run's state, the records that change it, and their stored forms."""
