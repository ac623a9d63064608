"""Keys, spaces, transitions and input checks: what every other layer stands on."""
