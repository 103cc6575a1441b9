"""`lorafleet serve` on one machine, with a private Redis and Ray. Start at `fleet.run`."""
