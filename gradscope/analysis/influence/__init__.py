"""Which examples matter: `rank` and `influence`."""
